// Calling the server, with types from its OpenAPI document.

import createClient from "openapi-fetch";
import type { components, paths } from "./schema";

export type Schemas = components["schemas"];

const TIMEOUT_MS = 30_000;

export class Failure extends Error {
  constructor(
    message: string,
    readonly hint?: string | null,
    readonly status?: number,
  ) {
    super(message);
  }
}

export const asFailure = (error: unknown) => (error instanceof Failure ? error : new Failure(String(error)));

/** The tab keeps the token until it closes. Each change is announced as a `token` event. */
export const token = {
  get: () => sessionStorage.getItem("token"),
  set(secret: string | null, why?: Failure) {
    if (secret) sessionStorage.setItem("token", secret);
    else sessionStorage.removeItem("token");
    dispatchEvent(new CustomEvent("token", { detail: why }));
  },
};

async function send(request: Request): Promise<Response> {
  const secret = token.get();
  if (secret) request.headers.set("authorization", `Bearer ${secret}`);
  // Only the headers have a deadline, since a stream of events may go on for hours.
  const late = new AbortController();
  const timer = setTimeout(() => late.abort(), request.method === "GET" ? TIMEOUT_MS : 10 * TIMEOUT_MS);
  const response = await fetch(request, { signal: AbortSignal.any([request.signal, late.signal]) })
    .catch(() => Promise.reject(new Failure("the server does not answer")))
    .finally(() => clearTimeout(timer));
  if (response.ok) return response;
  const said: Partial<Schemas["Failed"]> | null = await response.json().catch(() => null);
  const message = said?.error?.message ?? `the server, or a proxy in front of it, answers ${response.status}`;
  const failure = new Failure(message, said?.error?.hint, response.status);
  if (response.status === 401 && said?.error && secret && secret === token.get()) token.set(null, failure);
  throw failure;
}

export const api = createClient<paths>({ baseUrl: location.origin, fetch: send });

/** A failure has been thrown by now, so there is always data. */
export const data = async <T>(reply: Promise<{ data?: T }>) => (await reply).data as T;

export async function allPages<T>(
  page: (query: { limit: number; after?: string }) => Promise<{ data?: { items: T[]; next?: string | null } }>,
): Promise<T[]> {
  const all: T[] = [];
  for (let after: string | undefined; ; ) {
    const { items, next } = await data(page({ limit: 1000, after }));
    all.push(...items);
    if (!next) return all;
    after = next;
  }
}

export type Line = { number: number; time: string } & (
  | Extract<Schemas["Event"], { event: string }>
  // The generator drops the tag of an event whose fields are a schema of their own.
  | ({ event: "plan" } & Schemas["Proposal"])
  | ({ event: "transfer" } & Schemas["TransferProgress"])
  | { event: "question"; question: string }
  | { event: "alive" }
  | { event: "end"; operation: Schemas["Operation"] }
);

/** Gives an operation's events in batches as they come. It ends with the stream, which may have broken off. */
export async function* follow(tenant: string, operation: string, after: number, signal: AbortSignal) {
  const params = { path: { tenant, operation }, query: { after } };
  const path = "/v1/tenants/{tenant}/operations/{operation}/events";
  const body = await data(api.GET(path, { params, parseAs: "stream", signal }));
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; reader; ) {
    const { value, done } = await reader.read();
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop() ?? "";
    yield lines.map((line): Line => JSON.parse(line));
  }
}
