// What can be done to a cluster, and what that means on its provider.

import { api, data, type Schemas } from "../api";
import { useData, useOperationEvents } from "../hooks";
import { Action } from "../parts/actions";
import { Loaded, Problem } from "../parts/basics";
import { Plan } from "../parts/events";
import { owns, type Place } from "../place";

type Cluster = Schemas["ClusterOverview"];
type Change = "start" | "stop" | "down";

const NEVER_MS = 2 ** 31 - 1;

const DELETING: Record<string, string> = {
  onprem: "Ray and its jobs end. The hosts stay on, with the files that were copied to them.",
  slurm: "Its Slurm jobs are cancelled. Files in your home directory stay.",
  kubernetes: "Its jobs end, and its RayCluster is deleted with its pods.",
  anyscale: "Its jobs end, and the workspace is deleted with the files that are saved in it.",
  aws: "Its jobs end, and its instances are terminated with their disks.",
  gcp: "Its jobs end, and its instances are deleted with their disks.",
};

function meaning(change: Change, { provider, managed }: Cluster): string {
  if (change === "start") return "Its machines are started, and are billed again.";
  if (change === "down")
    return DELETING[provider] ?? `Its jobs end, and the provider ${provider} is asked to delete it.`;
  if (managed) return "Its jobs and its nodes end. The platform keeps its settings.";
  return "Its jobs end, and its machines are powered off. Their disks stay, and may still be billed.";
}

const submit = ({ tenant, name }: Place, change: Change, body: Schemas["PowerRequest"]) =>
  data(
    api.POST(`/v1/tenants/{tenant}/clusters/{cluster}/${change}`, {
      params: { path: { tenant, cluster: name } },
      body,
    }),
  );

function PlanOf({ tenant, id }: { tenant: string; id: string }) {
  return <Loaded from={useOperationEvents(tenant, id)}>{(lines) => <Plan lines={lines} />}</Loaded>;
}

function Preview({ place, change }: { place: Place; change: Change }) {
  const planned = useData(() => submit(place, change, { dry_run: true }), NEVER_MS);
  if (planned.failure) return <Problem of={planned.failure} />;
  return planned.value ? <PlanOf tenant={place.tenant} id={planned.value.id} /> : null;
}

export function ClusterActions({
  place,
  cluster,
  state,
}: {
  place: Place;
  cluster: Cluster;
  state?: Schemas["ClusterState"];
}) {
  const params = { path: { tenant: place.tenant, cluster: place.name } };
  const openRay = async () => {
    const { url } = await data(api.POST("/v1/tenants/{tenant}/clusters/{cluster}/dashboard", { params }));
    window.open(url, "_blank", "noopener");
  };
  const adopt = !owns(place, cluster.owner);
  const button = (change: Change, label: string) => (
    <Action
      label={label}
      kind={change === "down" ? "danger" : undefined}
      question={`${label} ${place.name} in ${place.tenant}?`}
      work={() => submit(place, change, { adopt })}
    >
      {adopt && <b>This cluster belongs to {cluster.owner}.</b>}
      <p>{meaning(change, cluster)}</p>
      <Preview place={place} change={change} />
    </Action>
  );
  return (
    <div class="buttons">
      {(state === "ready" || state === "degraded") && <Action label="Ray dashboard" kind="primary" work={openRay} />}
      {cluster.can_stop && state === "stopped" && button("start", "Start")}
      {cluster.can_stop && state && state !== "stopped" && state !== "absent" && button("stop", "Stop")}
      {button("down", "Delete")}
    </div>
  );
}
