// The page's own addresses: #/, #/studies/NAME and #/studies/NAME/trials/NUMBER.

export function studyLink(name) {
  return `#/studies/${encodeURIComponent(name)}`;
}

export function trialLink(name, number) {
  return `${studyLink(name)}/trials/${number}`;
}

export function currentPlace() {
  const [, name, number] = location.hash.match(/^#\/studies\/([^/]+)(?:\/trials\/(\d+))?$/) ?? [];
  try {
    return { name: name && decodeURIComponent(name), number: number && Number(number) };
  } catch {
    return {};
  }
}
