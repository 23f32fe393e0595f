// Meters and charts. Each also gives its numbers as text.

import { amount, clock, money } from "../format";

export function Meter({ label, used, limit }: { label: string; used?: number; limit?: number | null }) {
  return (
    <div class="meter">
      <div class="quiet">{label}</div>
      <b>{used === undefined ? "unknown" : amount(used)}</b>
      {limit != null && <span class="quiet"> of {amount(limit)}</span>}
      {limit != null && used !== undefined && (
        <progress aria-label={label} class={used >= limit ? "full" : ""} value={limit ? used : 1} max={limit || 1} />
      )}
    </div>
  );
}

export function DailyCosts({ month, costs }: { month: string; costs: number[] }) {
  const [year = 0, number = 0] = month.split("-").map(Number);
  const [most, length] = [Math.max(...costs, 0), new Date(year, number, 0).getDate()];
  const days = costs.map((cost, at) => ({ cost, day: at + 1 }));
  const label = `Cost on each day: ${costs.map(money).join(", ")}`;
  return (
    <figure>
      <div class="quiet">{money(most)}</div>
      <svg class="chart" role="img" aria-label={label} viewBox={`0 0 ${length} 1`} preserveAspectRatio="none">
        {days.map(({ cost, day }) => (
          <rect key={day} x={day - 0.9} y={1 - cost / (most || 1)} width="0.8" height={cost / (most || 1)}>
            <title>{`Day ${day}: ${money(cost)}`}</title>
          </rect>
        ))}
      </svg>
      <figcaption>
        <span>Day 1</span>
        <span>Day {length}</span>
      </figcaption>
    </figure>
  );
}

export interface Sample {
  time: number;
  used: number;
  total: number;
}

export function Utilisation({ resource, samples }: { resource: string; samples: Sample[] }) {
  const [first, last] = [samples[0], samples.at(-1)];
  if (!first || !last) return null;
  const most = Math.max(...samples.map((sample) => sample.total)) || 1;
  const points = (key: "used" | "total") =>
    samples.map((one) => `${(one.time - first.time) / (last.time - first.time || 1)},${1 - one[key] / most}`).join(" ");
  const [unit, scale] = resource.includes("memory") ? [" GiB", 2 ** 30] : ["", 1];
  const label = `${resource}: ${amount(last.used / scale)} of ${amount(last.total / scale)}${unit}`;
  return (
    <figure>
      <b>{label}</b>
      <svg class="chart low" role="img" aria-label={label} viewBox="0 -0.05 1 1.05" preserveAspectRatio="none">
        <polygon points={`0,1 ${points("used")} 1,1`} />
        <polyline points={points("total")} />
      </svg>
      <figcaption>
        <span>{clock(first.time)}</span>
        <span>{clock(last.time)}</span>
      </figcaption>
    </figure>
  );
}
