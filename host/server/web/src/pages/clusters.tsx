// The list of clusters. It comes at once from the server's records, and the providers' answers fill in the states.

import { useState } from "preact/hooks";
import { allPages, api, data, type Schemas } from "../api";
import { amount, money, span } from "../format";
import { useData } from "../hooks";
import { Card, Loaded, State, Table } from "../parts/basics";
import { Meter } from "../parts/charts";
import { account, inTenant, link, may, type Place } from "../place";

type Cluster = Schemas["ClusterOverview"];

/** A running node has a CPU, so none means that its size is not known. */
const cpus = (usage: Schemas["TenantUsage"]) => (usage.nodes && !usage.cpus ? undefined : usage.cpus);
const hourly = (usage: Schemas["TenantUsage"]) => (usage.nodes && !usage.hourly ? undefined : usage.hourly);

function Limits({ tenant }: { tenant: string }) {
  const info = useData(() => data(api.GET("/v1/tenants/{tenant}", inTenant(tenant))));
  return (
    <Loaded from={info}>
      {({ usage, policy: { limits } }) => (
        <div class="meters">
          <Meter label="Clusters" used={usage.clusters} limit={limits?.clusters} />
          <Meter label="Nodes" used={usage.nodes} limit={limits?.nodes} />
          <Meter label="CPUs" used={cpus(usage)} limit={limits?.cpus} />
          <Meter label="Accelerators" used={usage.accelerators} limit={limits?.accelerators} />
          <Meter label="Cost an hour" used={hourly(usage)} limit={limits?.hourly} />
        </div>
      )}
    </Loaded>
  );
}

export function Clusters(place: Place) {
  const { tenant } = place;
  const [[search, setSearch], [wanted, setWanted], [onlyOwn, setOnlyOwn]] = [
    useState(""),
    useState(""),
    useState(false),
  ];
  const clusters = useData(() => data(api.GET("/v1/tenants/{tenant}/overview", inTenant(tenant))));
  const listed = useData(
    () => allPages((query) => api.GET("/v1/tenants/{tenant}/clusters", { params: { path: { tenant }, query } })),
    // Each round asks the provider about every cluster.
    (clusters.value?.length ?? 0) > 100 ? 60_000 : 5000,
  );
  const states = new Map(listed.failure ? [] : listed.value?.map((one) => [one.name, one.state]));
  const state = (one: Cluster) => states.get(one.name) ?? (listed.failure ? "unknown" : "checking");
  const isShown = (one: Cluster) =>
    `${one.name} ${one.provider} ${one.owner ?? ""}`.toLowerCase().includes(search.trim().toLowerCase()) &&
    (!wanted || state(one) === wanted) &&
    (!onlyOwn || one.owner === account(place.me));
  return (
    <>
      <div class="title">
        <h1>Clusters</h1>
        {may(place, "member") && (
          <a class="button primary end" href={link(tenant, "launch")}>
            Launch
          </a>
        )}
      </div>
      <Limits tenant={tenant} />
      <Card>
        <div class="fields">
          <label>
            Search <input type="search" onInput={(event) => setSearch(event.currentTarget.value)} />
          </label>
          <label>
            State
            <select onChange={(event) => setWanted(event.currentTarget.value)}>
              <option value="">any</option>
              {["ready", "starting", "queued", "degraded", "stopped", "failed", "absent", "unknown"].map((one) => (
                <option key={one}>{one}</option>
              ))}
            </select>
          </label>
          <label class="check">
            <input type="checkbox" onChange={(event) => setOnlyOwn(event.currentTarget.checked)} /> Only mine
          </label>
        </div>
        <Loaded from={{ ...clusters, failure: clusters.failure ?? listed.failure }}>
          {(all) => (
            <Table
              rows={all.filter(isShown)}
              id={(one) => one.name}
              empty={all.length ? "No cluster matches." : "The tenant has no clusters."}
              columns={{
                Name: (one) => <a href={link(tenant, "clusters", one.name)}>{one.name}</a>,
                State: (one) => <State of={state(one)} />,
                Owner: (one) => one.owner,
                Provider: (one) => one.provider,
                Nodes: (one) => one.usage.nodes,
                CPUs: (one) => (cpus(one.usage) === undefined ? "unknown" : amount(one.usage.cpus)),
                "Cost an hour": (one) => money(hourly(one.usage)),
                Age: (one) => one.created && span(Date.now() / 1000 - one.created),
              }}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}
