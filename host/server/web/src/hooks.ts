// Keeping data up to date, and knowing when it is not.

import { useEffect, useRef, useState } from "preact/hooks";
import { asFailure, type Failure, follow, type Line } from "./api";

export interface Loading<T> {
  value?: T;
  /** When `value` arrived. */
  at?: Date;
  /** Of the latest try. */
  failure?: Failure;
}

export const refreshAll = () => dispatchEvent(new Event("refresh"));

export function useEvent(name: string, listener: (event: Event) => void) {
  const latest = useRef(listener);
  latest.current = listener;
  useEffect(() => {
    const call = (event: Event) => latest.current(event);
    addEventListener(name, call);
    return () => removeEventListener(name, call);
  }, [name]);
}

/** Loads again every `everyMs` while the tab is in view, and after each action. Another `key` starts afresh. */
export function useData<T>(load: () => Promise<T>, everyMs = 3000, key = ""): Loading<T> {
  const [state, setState] = useState<Loading<T> & { key: string }>({ key });
  const latest = useRef(load);
  latest.current = load;
  useEffect(() => {
    let [round, timer] = [0, 0];
    const refresh = async () => {
      clearTimeout(timer);
      const own = ++round;
      const outcome: Loading<T> = await latest.current().then(
        (value) => ({ value, at: new Date(), failure: undefined }),
        (error) => ({ failure: asFailure(error) }),
      );
      if (own !== round) return;
      setState((earlier) => ({ ...(earlier.key === key && earlier), ...outcome, key }));
      if (!document.hidden) timer = setTimeout(refresh, everyMs);
    };
    const ended = new AbortController();
    addEventListener("refresh", refresh, { signal: ended.signal });
    document.addEventListener("visibilitychange", () => document.hidden || refresh(), { signal: ended.signal });
    refresh();
    return () => {
      round++;
      clearTimeout(timer);
      ended.abort();
    };
  }, [everyMs, key]);
  return state.key === key ? state : {};
}

const MAX_LINES = 5000;

/** The events of an operation, as they come. */
export function useOperationEvents(tenant: string, id: string): Loading<Line[]> {
  const [state, setState] = useState<Loading<Line[]>>({});
  useEffect(() => {
    const ended = new AbortController();
    let lines: Line[] = [];
    const read = async () => {
      for await (const batch of follow(tenant, id, lines.at(-1)?.number ?? 0, ended.signal)) {
        lines = [...lines, ...batch.filter((line) => line.number)].slice(-MAX_LINES);
        setState({ value: lines, at: new Date() });
        if (batch.some((line) => line.event === "question")) refreshAll();
        if (batch.some((line) => line.event === "end")) return true;
      }
    };
    (async () => {
      while (!ended.signal.aborted) {
        if (await read().catch((error) => setState((earlier) => ({ ...earlier, failure: asFailure(error) })))) return;
        await new Promise((resolve) => setTimeout(resolve, 2000));
      }
    })();
    return () => ended.abort();
  }, [tenant, id]);
  return state;
}
