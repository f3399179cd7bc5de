// Talking to the server, with the token if it wants one.

import { ask, field } from "./dialog.js";

const TOKEN = "cas-token";
let asking;

export async function get(path) {
  return (await send(path)).json();
}

export async function post(path, body = {}) {
  return (await send(path, JSON.stringify(body))).json();
}

export function studyPath(name) {
  return `studies/${encodeURIComponent(name)}`;
}

/** Asks for the token when the server refuses, and tries once more. */
export async function send(path, body) {
  let response = await attempt(path, body, sessionStorage.getItem(TOKEN));
  if (response.status === 401) {
    await (asking ??= askForToken().finally(() => (asking = undefined)));
    response = await attempt(path, body, sessionStorage.getItem(TOKEN));
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  const error = new Error(problem.detail ?? `The server answered ${response.status}.`);
  throw Object.assign(error, { status: response.status });
}

function attempt(path, body, token) {
  const headers = {
    ...(token && { Authorization: `Bearer ${token}` }),
    ...(body && { "Content-Type": "application/json" }),
  };
  return fetch(`api/v1/${path}`, { method: body ? "POST" : "GET", headers, body }).catch(() => {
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
      const response = await attempt("studies", undefined, token);
      if (response.status === 401) throw new Error("That is not the server's token.");
      sessionStorage.setItem(TOKEN, token);
    },
  );
}
