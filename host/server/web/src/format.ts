// Numbers and times, as people read them.

type Time = string | number | Date;

/** A number is in seconds since 1970. */
const date = (time: Time) => new Date(typeof time === "number" ? time * 1000 : time);

export const when = (time?: Time | null) =>
  time ? date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" }) : "";

export const clock = (time: Time) => date(time).toLocaleTimeString();

export const amount = (value: number) => value.toLocaleString([], { maximumFractionDigits: 2 });

export const money = (value?: number | null) =>
  value == null ? "unknown" : value.toLocaleString([], { minimumFractionDigits: 2, maximumFractionDigits: 2 });

export function span(seconds: number): string {
  if (seconds >= 172_800) return `${Math.floor(seconds / 86_400)} days`;
  if (seconds >= 7200) return `${Math.floor(seconds / 3600)} h`;
  return seconds >= 120 ? `${Math.floor(seconds / 60)} min` : `${Math.max(0, Math.floor(seconds))} s`;
}

export const sentence = (text: string) => `${text.charAt(0).toUpperCase()}${text.slice(1).replace(/\.$/, "")}.`;
