// All that the operator has set for the tenant.

import { api, data, type Schemas } from "../api";
import { amount, money } from "../format";
import { useData } from "../hooks";
import { Card, Facts, Loaded, Quiet, Table, Words } from "../parts/basics";
import { inTenant, type Place } from "../place";

const limit = (value?: number | null) => (value == null ? "no limit" : amount(value));
const allowed = (yes?: boolean) => (yes ? "allowed" : "not allowed");
const WHEN_SPENT = { keep: "keep running", stop: "are stopped", delete: "are deleted" };

function Rules({ policy, ssh_key }: Schemas["Tenant"]) {
  const { allow, limits, budget, prices = [] } = policy;
  const inherit = (own?: Schemas["UserLimits"]) => ({
    ...policy.per_user,
    ...Object.fromEntries(Object.entries(own ?? {}).filter(([, value]) => value != null)),
  });
  const rows: [string, Schemas["UserLimits"]][] = [
    ["The whole tenant", { ...limits, monthly: budget?.monthly }],
    ["Each user", inherit()],
    ...Object.entries(policy.users ?? {}).map(([name, own]): [string, Schemas["UserLimits"]] => [name, inherit(own)]),
  ];
  const keys = (price: Schemas["Price"]) =>
    Object.entries(price.node_config ?? {}).map(([key, value]) => `${key}: ${JSON.stringify(value)}`);
  return (
    <>
      <Card title="Limits">
        <Table
          rows={rows}
          id={([who]) => who}
          empty=""
          columns={{
            For: ([who]) => who,
            Clusters: ([, own]) => limit(own.clusters),
            Nodes: ([, own]) => limit(own.nodes),
            CPUs: ([, own]) => limit(own.cpus),
            Accelerators: ([, own]) => limit(own.accelerators),
            "Cost an hour": ([, own]) => limit(own.hourly),
            "Monthly budget": ([, own]) => limit(own.monthly),
          }}
        />
        <Facts
          of={{
            "Budget warning at": `${amount((budget?.warn_at ?? 0.8) * 100)}%`,
            "Once it is spent": `running clusters ${WHEN_SPENT[budget?.when_spent ?? "keep"]}`,
            "Requests a second": limits?.requests_per_second,
            "Plugin calls at once": limits?.plugin_calls,
            Uploads: `${limits?.upload_mib} MiB`,
          }}
        />
      </Card>
      <Card title="Permissions">
        <Facts
          of={{
            Internet: allowed(allow?.internet),
            Networks: allow?.networks?.join(", ") || "none",
            SSH: allowed(allow?.ssh),
            "Own plugins": allowed(allow?.plugins),
            "Adopting a colleague's cluster": allowed(!policy.forbid_adopt),
            "SSH key": ssh_key && <code>{ssh_key}</code>,
          }}
        />
      </Card>
      <Card title="Prices">
        <Table
          rows={prices}
          id={(price) => prices.indexOf(price)}
          empty="The operator has set no prices."
          columns={{
            Provider: (price) => price.provider ?? "any",
            Machines: (price) => keys(price).join(", ") || "any",
            "Cost an hour": (price) => money(price.hourly),
            CPUs: (price) => price.cpus ?? "unknown",
            Accelerators: (price) => price.accelerators,
          }}
        />
      </Card>
    </>
  );
}

export function Policy({ tenant }: Place) {
  const info = useData(() => data(api.GET("/v1/tenants/{tenant}", inTenant(tenant))), 10_000);
  return (
    <>
      <h1>Policy</h1>
      <Quiet>
        <Words text="An operator changes it with `raylift tenant set`." />
      </Quiet>
      <Loaded from={info}>{(value) => <Rules {...value} />}</Loaded>
    </>
  );
}
