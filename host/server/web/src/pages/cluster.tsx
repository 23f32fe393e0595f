// One cluster.

import { useState } from "preact/hooks";
import { api, data, type Line, type Schemas } from "../api";
import { money, span, when } from "../format";
import { useData } from "../hooks";
import { Card, Facts, Loaded, Log, Problem, Quiet, State, Table, Words } from "../parts/basics";
import { type Sample, Utilisation } from "../parts/charts";
import { eventLines, Progress } from "../parts/events";
import { inTenant, link, may, type Place } from "../place";
import { ClusterActions } from "./cluster_actions";
import { OperationTable } from "./operations";

const MAX_SAMPLES = 1200;
const OBSTACLES: Record<Schemas["Obstacle"], string> = {
  no_type: "No node type can hold it.",
  maximum: "The cluster has its `max_workers`.",
  set_aside: "The node types that could hold it have just failed.",
};

/** By cluster and then by resource, for as long as the tab is open. */
const histories = new Map<string, Map<string, Sample[]>>();

const pathOf = ({ tenant, name }: Place) => ({ tenant, cluster: name });

async function loadStatus(place: Place) {
  const status = await data(api.GET("/v1/tenants/{tenant}/clusters/{cluster}", { params: { path: pathOf(place) } }));
  const key = link(place.tenant, place.name);
  const history = new Map<string, Sample[]>();
  for (const { resource, used, total } of status.ray.usage) {
    const earlier = histories.get(key)?.get(resource) ?? [];
    history.set(resource, [...earlier, { time: Date.now() / 1000, used, total }].slice(-MAX_SAMPLES));
  }
  if (history.size) histories.set(key, history);
  return { status, history };
}

function Machines({ status, history }: Awaited<ReturnType<typeof loadStatus>>) {
  const why = ({ obstacle }: Schemas["Pending"]) =>
    obstacle ? OBSTACLES[obstacle] : (status.controller?.trouble ?? "It waits for a node with room.");
  const autostop = status.controller?.autostop;
  return (
    <>
      <Facts
        of={{
          Provider: status.provider,
          Address: status.address,
          "Cost an hour": money(status.cost?.hourly),
          Autostop: autostop?.seconds_left != null && `${autostop.action} in ${span(autostop.seconds_left)}`,
          Reason: status.reason && <Words text={status.reason} />,
          Autoscaler: status.controller?.trouble && <Words text={status.controller.trouble} />,
          ...status.details,
        }}
      />
      <Card title="Nodes">
        <Table
          rows={status.nodes}
          id={(node) => node.id}
          empty="It has no nodes."
          columns={{
            Name: (node) => node.name,
            Type: (node) => node.node_type,
            Machine: (node) => <State of={node.state} />,
            Ray: (node) => <State of={node.ray} />,
            Address: (node) => node.ip,
            Note: (node) => node.reason,
          }}
        />
      </Card>
      {history.size > 0 && (
        <Card title="Utilisation, while this tab has watched">
          <div class="meters">
            {[...history].map(([resource, samples]) => (
              <Utilisation key={resource} resource={resource} samples={samples} />
            ))}
          </div>
        </Card>
      )}
      {status.ray.pending.length > 0 && (
        <Card title="Pending demand">
          <Table
            rows={status.ray.pending}
            id={(one) => one.kind + one.demand}
            empty=""
            columns={{ Demand: (one) => one.demand, Kind: (one) => one.kind, Why: (one) => <Words text={why(one)} /> }}
          />
        </Card>
      )}
    </>
  );
}

/** As Ray's Jobs API has it. */
interface Job {
  submission_id?: string;
  job_id?: string;
  status: string;
  entrypoint: string;
  start_time?: number;
}

function Jobs({ place }: { place: Place }) {
  const params = { path: { ...pathOf(place), path: "api/jobs/" } };
  const pathSerializer = () =>
    `${location.origin}/v1/tenants/${place.tenant}/clusters/${encodeURIComponent(place.name)}/ray/api/jobs/`;
  const jobs = useData(async () => {
    const reply = await data(api.GET("/v1/tenants/{tenant}/clusters/{cluster}/ray/{path}", { params, pathSerializer }));
    return (Array.isArray(reply) ? (reply as Job[]) : []).sort((a, b) => (b.start_time ?? 0) - (a.start_time ?? 0));
  }, 5000);
  const id = (job: Job) => String(job.submission_id ?? job.job_id);
  return (
    <Loaded from={jobs}>
      {(all) => (
        <Table
          rows={all}
          id={id}
          empty="Ray has no jobs."
          columns={{
            Job: id,
            State: (job) => <State of={String(job.status)} />,
            Started: (job) => when(job.start_time && job.start_time / 1000),
            Command: (job) => <code>{String(job.entrypoint)}</code>,
          }}
        />
      )}
    </Loaded>
  );
}

function Decisions({ place }: { place: Place }) {
  const params = { path: pathOf(place), query: { controller: true } };
  const events = useData(() => data(api.GET("/v1/tenants/{tenant}/clusters/{cluster}/events", { params })), 5000);
  const show = (lines: string[]) =>
    lines.length ? <Log label="Autoscaler" lines={lines} /> : <Quiet>It has done nothing yet.</Quiet>;
  return <Loaded from={events}>{(all) => show(eventLines(all as Line[]))}</Loaded>;
}

function Logs({ place }: { place: Place }) {
  const [params, [node, setNode]] = [{ path: pathOf(place), query: { lines: 500 } }, useState("")];
  const load = () => data(api.GET("/v1/tenants/{tenant}/clusters/{cluster}/logs", { params }));
  const logs = useData(() => load().catch((failure) => (failure.status === 404 ? [] : Promise.reject(failure))), 5000);
  const show = (all: Schemas["NodeLog"][]) => {
    const log = all.find((one) => one.node === node) ?? all[0];
    if (!log) return <Quiet>No node has a set-up log.</Quiet>;
    return (
      <>
        <label>
          Node
          <select value={log.node} onChange={(event) => setNode(event.currentTarget.value)}>
            {all.map((one) => (
              <option key={one.node}>{one.node}</option>
            ))}
          </select>
        </label>
        <Log key={log.node} label={`Set-up of ${log.node}`} lines={log.lines} />
      </>
    );
  };
  return <Loaded from={logs}>{show}</Loaded>;
}

function Existing({ place, cluster }: { place: Place; cluster: Schemas["ClusterOverview"] }) {
  const live = useData(() => loadStatus(place));
  const state = live.failure ? undefined : live.value?.status.state;
  return (
    <>
      <div class="title">
        <h1>{place.name}</h1>
        <State of={state ?? "unknown"} />
        {cluster.owner && <span class="quiet">of {cluster.owner}</span>}
        {may(place, "member") && <ClusterActions place={place} cluster={cluster} state={state} />}
      </div>
      <Loaded from={live}>{(value) => <Machines {...value} />}</Loaded>
      {may(place, "member") && (state === "ready" || state === "degraded") && (
        <Card title="Jobs">
          <Jobs place={place} />
        </Card>
      )}
      {!cluster.managed && (
        <Card title="Autoscaler">
          <Decisions place={place} />
        </Card>
      )}
      {!cluster.managed && (
        <Card title="Set-up logs">
          <Logs place={place} />
        </Card>
      )}
    </>
  );
}

export function Cluster(place: Place) {
  const { tenant, name } = place;
  const clusters = useData(() => data(api.GET("/v1/tenants/{tenant}/overview", inTenant(tenant))));
  const operations = useData(async () => {
    const params = { path: { tenant }, query: { cluster: name, limit: 50 } };
    return (await data(api.GET("/v1/tenants/{tenant}/operations", { params }))).items.filter((one) => !one.dry_run);
  });
  const latest = operations.value?.[0];
  const show = (all: Schemas["ClusterOverview"][]) => {
    const cluster = all.find((one) => one.name === name);
    if (cluster) return <Existing place={place} cluster={cluster} />;
    return (
      <div class="title">
        <h1>{name}</h1>
        <State of="absent" />
        <Quiet>The tenant has no cluster of this name.</Quiet>
      </div>
    );
  };
  return (
    <>
      {latest && !latest.ended && (
        <Card title={`Under way: ${latest.action}`}>
          <Progress key={latest.id} place={place} operation={latest} />
        </Card>
      )}
      {latest?.state === "failed" && latest.error && (
        <div class="banner">
          <a href={link(tenant, "operations", latest.id)}>The latest {latest.action} has failed.</a>
          <Problem of={latest.error} />
        </div>
      )}
      <Loaded from={clusters}>{show}</Loaded>
      <Card title="Operations">
        <Loaded from={operations}>{(all) => <OperationTable tenant={tenant} operations={all} />}</Loaded>
      </Card>
    </>
  );
}
