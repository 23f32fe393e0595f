// A month's cost and hours, and the budgets.

import { api, data, type Schemas } from "../api";
import { amount, money } from "../format";
import { useData } from "../hooks";
import { Card, Loaded, State, Table } from "../parts/basics";
import { DailyCosts, Meter } from "../parts/charts";
import { link, type Place } from "../place";

const NO_OWNER = "no owner";

function Report({ month, rows, days, budgets }: Schemas["UsageReport"]) {
  const byUser = new Map<string, number>();
  for (const { user, cost } of rows) byUser.set(user ?? NO_OWNER, (byUser.get(user ?? NO_OWNER) ?? 0) + cost);
  const sum = (key: "cost" | "node_hours" | "accelerator_hours") => rows.reduce((total, row) => total + row[key], 0);
  const budgetOf = (user: string | null) => budgets.find((budget) => (budget.user ?? null) === user);
  const budgetCell = (user: string) => {
    const budget = budgetOf(user);
    return (
      budget && (
        <span>
          {money(budget.monthly)} <State of={budget.state} />
        </span>
      )
    );
  };
  return (
    <>
      <div class="meters">
        <Meter
          label={budgetOf(null) ? "Cost, of the budget" : "Cost"}
          used={sum("cost")}
          limit={budgetOf(null)?.monthly}
        />
        <Meter label="Node hours" used={sum("node_hours")} />
        <Meter label="Accelerator hours" used={sum("accelerator_hours")} />
      </div>
      {budgetOf(null)?.state === "spent" && (
        <div class="banner">The budget is spent, so no machine is added this month.</div>
      )}
      {rows.some((row) => row.unpriced_hours > 0) && <p>The cost leaves out the nodes that have no price.</p>}
      <Card title="Cost on each day, in UTC">
        <DailyCosts month={month} costs={days} />
      </Card>
      <Card title="By user">
        <Table
          rows={[...byUser].sort((a, b) => b[1] - a[1])}
          id={([user]) => user}
          empty="Nothing ran in this month."
          columns={{
            User: ([user]) => user,
            Cost: ([, cost]) => money(cost),
            Share: ([user, cost]) => <progress aria-label={`Share of ${user}`} value={cost} max={sum("cost") || 1} />,
            Budget: ([user]) => budgetCell(user),
          }}
        />
      </Card>
      <Card title="By cluster">
        <Table
          rows={rows.toSorted((a, b) => b.cost - a.cost)}
          id={(row) => link(row.cluster, row.user ?? "")}
          empty="Nothing ran in this month."
          columns={{
            Cluster: (row) => row.cluster,
            User: (row) => row.user ?? NO_OWNER,
            Hours: (row) => amount(row.hours),
            "Node hours": (row) => amount(row.node_hours),
            Cost: (row) => (row.unpriced_hours && !row.cost ? "no price" : money(row.cost)),
          }}
        />
      </Card>
    </>
  );
}

export function Usage({ tenant, name }: Place) {
  const params = { path: { tenant }, query: { month: name || undefined } };
  const report = useData(() => data(api.GET("/v1/tenants/{tenant}/usage", { params })), 10_000);
  const month = report.value?.month ?? name;
  const beside = (step: number) => {
    const first = new Date(`${month}-01T00:00:00Z`);
    first.setUTCMonth(first.getUTCMonth() + step);
    return link(tenant, "usage", first.toISOString().slice(0, 7));
  };
  return (
    <>
      <div class="title">
        <h1>Usage {month && `in ${month}`}</h1>
        {report.value && (
          <div class="buttons">
            <a class="button" href={beside(-1)}>
              Earlier
            </a>
            <a class="button" href={beside(1)}>
              Later
            </a>
          </div>
        )}
      </div>
      <Loaded from={report}>{(value) => <Report {...value} />}</Loaded>
    </>
  );
}
