// Talking to the server, with the token if it wants one.

import { ask, field } from "./dialog.js";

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

function attempt(path, request, token) {
  const headers = { ...request.headers, ...(token && { Authorization: `Bearer ${token}` }) };
  return fetch(`api/v1/${path}`, { ...request, headers }).catch(() => {
    throw new Error("The server does not answer.");
  });
}

function askForToken() {
  const input = { name: "token", type: "password", required: true, pattern: "[ -~]+" };
  const hint = "The server's CAS_TOKEN. It is kept until this tab closes.";
  return ask(
    "This server needs a token",
    "Sign in",
    field("Token", input, hint),
    async ({ token }) => {
      const response = await attempt("studies", {}, token);
      if (response.status === 401) throw new Error("That is not the server's token.");
      sessionStorage.setItem(TOKEN, token);
    },
  );
}
