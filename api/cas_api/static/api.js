// Talking to the server, with the token if it wants one.

import { ask, field } from "./dialog.js";
import { h } from "./dom.js";

const TOKEN = "cas-token";
let asking;

export async function get(path) {
  return (await send(path)).json();
}

export async function post(path, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return (await send(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

export function studyPath(name) {
  return `studies/${encodeURIComponent(name)}`;
}

/** Asks for the token when the server refuses, and tries once more. */
export async function send(path, request = {}) {
  let response = await attempt(path, request, sessionStorage.getItem(TOKEN));
  if (response.status === 401) {
    await (asking ??= askForToken().finally(() => (asking = undefined)));
    response = await attempt(path, request, sessionStorage.getItem(TOKEN));
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  const error = new Error(problem.detail ?? `The server answered ${response.status}.`);
  throw Object.assign(error, { status: response.status, key: problem.key });
}

/** Not with `fetch`, which cannot tell how far an upload has got. */
function attempt(path, { method = "GET", headers, body, signal, onprogress }, token) {
  const request = Object.assign(new XMLHttpRequest(), { responseType: "blob" });
  request.open(method, `api/v1/${path}`);
  const all = { ...headers, ...(token && { Authorization: `Bearer ${token}` }) };
  for (const header of Object.entries(all)) request.setRequestHeader(...header);
  request.upload.onprogress = onprogress;
  signal?.addEventListener("abort", () => request.abort());
  return new Promise((resolve, reject) => {
    request.onload = () =>
      resolve(new Response(request.status === 204 ? null : request.response, request));
    request.onerror = () => reject(new Error("The server does not answer."));
    request.onabort = () => reject(signal?.reason ?? new DOMException("Left.", "AbortError"));
    request.send(body);
  });
}

export function isSignedIn() {
  return TOKEN in sessionStorage;
}

export function signOut() {
  sessionStorage.removeItem(TOKEN);
  location.reload();
}

function askForToken() {
  const input = h("input", { name: "token", type: "password", required: true, pattern: "[ -~]+" });
  const hint = "The server's CAS_TOKEN. It is kept until you sign out, or close this tab.";
  return ask(
    "This server needs a token",
    "Sign in",
    field("Token", input, hint),
    async ({ token }) => {
      const response = await attempt("studies", {}, token);
      if (response.status === 401) throw new Error("That is not the server's token.");
      sessionStorage.setItem(TOKEN, token);
      dispatchEvent(new Event("signin"));
    },
  );
}
