// A list that goes from the newest to the oldest, one page at a time.

import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { data } from "../api";
import { useData } from "../hooks";
import { Card, Loaded } from "./basics";

interface Props<T> {
  page: (query: { limit: number; after?: string }) => Promise<{ data?: { items: T[]; next?: string | null } }>;
  children: (items: T[]) => ComponentChildren;
}

export function History<T>({ page, children }: Props<T>) {
  const [starts, setStarts] = useState<string[]>([]);
  const after = starts.at(-1);
  const loading = useData(() => data(page({ limit: 100, after })), 3000, after);
  const next = loading.value?.next;
  return (
    <Card>
      <Loaded from={loading}>{({ items }) => children(items)}</Loaded>
      <div class="buttons">
        {after && (
          <button type="button" onClick={() => setStarts(starts.slice(0, -1))}>
            Newer
          </button>
        )}
        {next && (
          <button type="button" onClick={() => setStarts([...starts, next])}>
            Older
          </button>
        )}
      </div>
    </Card>
  );
}
