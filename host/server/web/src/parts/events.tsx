// An operation's plan, events and question.

import { api, type Line, type Schemas } from "../api";
import { clock, money } from "../format";
import { useOperationEvents } from "../hooks";
import { owns, type Place } from "../place";
import { Action } from "./actions";
import { Facts, Loaded, Log, Problem, Quiet, Table, Words } from "./basics";

const steps = (plan: Schemas["Line"][]) =>
  plan.map((step) => `${step.action} ${step.nodes.join(", ") || step.node_type}`).join("; ") || "nothing to do";

function words(line: Line): string | undefined {
  switch (line.event) {
    case "note":
    case "waiting":
      return line.message;
    case "warning":
      return `warning: ${line.message}${line.hint ? ` (${line.hint})` : ""}`;
    case "plan":
    case "decision":
      return `${line.event}: ${steps(line.plan)}`;
    case "node":
      return `${line.node}: ${line.detail || line.phase}`;
    case "output":
      return `${line.node}| ${line.line}`;
    case "transfer":
      return line.done ? `${line.node}: copied ${line.what}` : undefined;
    case "question":
      return line.question;
  }
}

export const eventLines = (lines: Line[]) =>
  lines.flatMap((line) => (words(line) ? [`${clock(line.time)}  ${words(line)}`] : []));

const field = (step: Schemas["Line"]) =>
  step.path ? `${step.path}: ${JSON.stringify(step.before)} → ${JSON.stringify(step.after)}` : "";

export function Plan({ lines }: { lines: Line[] }) {
  const proposal = lines.findLast((line) => line.event === "plan");
  if (!proposal) return null;
  const cost = proposal.cost && `${money(proposal.cost.hourly)} an hour, and at most ${money(proposal.cost.most)}`;
  return (
    <>
      <Table
        rows={proposal.plan}
        id={(step) => proposal.plan.indexOf(step)}
        empty="There is nothing to change."
        columns={{
          Step: (step) => step.action,
          Nodes: (step) => step.nodes.join(", ") || step.node_type,
          Why: (step) => <Words text={`${step.reason} ${field(step)}`} />,
        }}
      />
      <Facts of={{ Where: proposal.location, Cost: cost, "Ends the jobs": proposal.interrupted_jobs.join(", ") }} />
    </>
  );
}

export function Progress({ place, operation }: { place: Place; operation: Schemas["Operation"] }) {
  const events = useOperationEvents(place.tenant, operation.id);
  const params = { path: { tenant: place.tenant, operation: operation.id } };
  const answer = (yes: boolean) => () =>
    api.POST("/v1/tenants/{tenant}/operations/{operation}/answer", { params, body: { yes } });
  const cancel = () => api.POST("/v1/tenants/{tenant}/operations/{operation}/cancel", { params });
  const mayEnd = !operation.ended && owns(place, operation.user);
  return (
    <div class="stack">
      {operation.error && <Problem of={operation.error} />}
      <Loaded from={events}>
        {(lines) => (
          <>
            <Plan lines={lines} />
            {operation.question && (
              <div class="title">
                <b>
                  <Words text={operation.question} />
                </b>
                {mayEnd && <Action label="Yes" kind="primary" work={answer(true)} />}
                {mayEnd && <Action label="No" work={answer(false)} />}
              </div>
            )}
            {lines.length ? <Log label="Events" lines={eventLines(lines)} /> : <Quiet>It has no events.</Quiet>}
          </>
        )}
      </Loaded>
      {mayEnd && !operation.question && (
        <div>
          <Action
            label="Cancel the operation"
            kind="danger"
            work={cancel}
            question={`Cancel the ${operation.action} of ${operation.cluster} in ${place.tenant}?`}
          >
            It ends where it is. Machines that it has made keep running.
          </Action>
        </div>
      )}
    </div>
  );
}
