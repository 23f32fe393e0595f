// Cards, tables, states, and what stands in for data that is missing or old.

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { clock, sentence } from "../format";
import type { Loading } from "../hooks";

export const Card = ({ title, children }: { title?: ComponentChildren; children: ComponentChildren }) => (
  <section>
    {title && <h2>{title}</h2>}
    {children}
  </section>
);

export const Quiet = ({ children }: { children: ComponentChildren }) => <p class="quiet">{children}</p>;

const TONES = {
  good: ["ready", "running", "alive", "done", "succeeded", "granted", "active", "within"],
  busy: ["queued", "starting", "pending", "asking", "recovering", "degraded", "accepted", "warning", "terminating"],
  bad: ["failed", "missing", "refused", "spent"],
};

export function State({ of }: { of: string }) {
  const tone = Object.entries(TONES).find(([, words]) => words.includes(of.toLowerCase()))?.[0];
  return <span class={`state ${tone ?? ""}`}>{of.toLowerCase().replaceAll("_", " ")}</span>;
}

/** The server marks names and commands with backticks. */
export const Words = ({ text }: { text: string }) => (
  <>{text.split("`").map((part, at) => (at % 2 ? <code key={part}>{part}</code> : part))}</>
);

export const Problem = ({ of }: { of: { message: string; hint?: string | null } }) => (
  <p class="problem">
    <Words text={sentence(of.message)} /> {of.hint && <Words text={sentence(of.hint)} />}
  </p>
);

export function Loaded<T>({ from, children }: { from: Loading<T>; children: (value: T) => ComponentChildren }) {
  const { value, at, failure } = from;
  return (
    <>
      {failure && (
        <div class="banner" role="status">
          <b>{at ? `This is not up to date. It is from ${clock(at)}.` : "This could not be loaded."}</b>
          <Problem of={failure} />
        </div>
      )}
      {value !== undefined && <div class={failure ? "stack stale" : "stack"}>{children(value)}</div>}
      {value === undefined && !failure && <Quiet>Loading…</Quiet>}
    </>
  );
}

const ROWS_AT_FIRST = 100;

interface TableProps<T> {
  rows: T[];
  /** Keeps the focus on its row when rows are added. */
  id: (row: T) => string | number;
  columns: Record<string, (row: T) => ComponentChildren>;
  empty: ComponentChildren;
}

export function Table<T>({ rows, id, columns, empty }: TableProps<T>) {
  const [shown, setShown] = useState(ROWS_AT_FIRST);
  if (!rows.length) return <Quiet>{empty}</Quiet>;
  return (
    <>
      <table>
        <thead>
          <tr>
            {Object.keys(columns).map((title) => (
              <th key={title} scope="col">
                {title}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.slice(0, shown).map((row) => (
            <tr key={id(row)}>
              {Object.entries(columns).map(([title, cell]) => (
                <td key={title} data-title={title}>
                  {cell(row)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {rows.length > shown && (
        <button type="button" onClick={() => setShown(shown * 2)}>
          Show more of the {rows.length}
        </button>
      )}
    </>
  );
}

export const Facts = ({ of }: { of: Record<string, ComponentChildren> }) => (
  <dl>
    {Object.entries(of)
      .filter(([, value]) => value || value === 0)
      .map(([label, value]) => (
        <div key={label}>
          <dt>{label}</dt>
          <dd>{value}</dd>
        </div>
      ))}
  </dl>
);

/** It opens at its newest line, and stays there unless the reader has scrolled up. */
export function Log({ label, lines }: { label: string; lines: string[] }) {
  const [box, isAtEnd] = [useRef<HTMLDivElement>(null), useRef(true)];
  useLayoutEffect(() => {
    if (isAtEnd.current) box.current?.scrollTo(0, box.current.scrollHeight);
  });
  const onScroll = () => {
    const element = box.current;
    if (element) isAtEnd.current = element.scrollHeight - element.scrollTop - element.clientHeight < 20;
  };
  return (
    <div class="log" ref={box} role="log" aria-live="off" aria-label={label} tabIndex={0} onScroll={onScroll}>
      {lines.join("\n")}
    </div>
  );
}
