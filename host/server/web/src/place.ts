// The address holds the tenant and the page: `#/TENANT/PAGE/NAME`.

import type { Schemas } from "./api";

const ROLES: Schemas["Role"][] = ["viewer", "member", "admin", "operator"];

/** What every page is given. */
export interface Place {
  tenant: string;
  /** The cluster, run or operation that the page is about. */
  name: string;
  me: Schemas["Token"];
  role: Schemas["Role"];
}

export const may = (place: Place, least: Schemas["Role"]) => ROLES.indexOf(place.role) >= ROLES.indexOf(least);

export const account = (me: Schemas["Token"]) => me.user ?? me.name;

/** Whether it is the user's own, or theirs to end as an admin. */
export const owns = (place: Place, owner?: string | null) =>
  may(place, "admin") || (may(place, "member") && (!owner || owner === account(place.me)));

export const link = (...words: string[]) => `#/${words.map(encodeURIComponent).join("/")}`;

export function wordsOfAddress(): string[] {
  try {
    return location.hash.split("/").slice(1).map(decodeURIComponent);
  } catch {
    return [];
  }
}

export const inTenant = (tenant: string) => ({ params: { path: { tenant } } });
