// Operations, and starting one from a cluster file.

import { useRef } from "preact/hooks";
import { api, data, type Schemas } from "../api";
import { when } from "../format";
import { useData } from "../hooks";
import { Form } from "../parts/actions";
import { Card, Facts, Loaded, Quiet, State, Table, Words } from "../parts/basics";
import { Progress } from "../parts/events";
import { History } from "../parts/history";
import { link, type Place } from "../place";

type Operation = Schemas["Operation"];

const action = (one: Operation) => (one.dry_run ? `plan of ${one.action}` : one.action);

export const OperationTable = ({ tenant, operations }: { tenant: string; operations: Operation[] }) => (
  <Table
    rows={operations}
    id={(one) => one.id}
    empty="There are no operations."
    columns={{
      Action: (one) => <a href={link(tenant, "operations", one.id)}>{action(one)}</a>,
      Cluster: (one) => one.cluster,
      State: (one) => <State of={one.state} />,
      By: (one) => one.user ?? one.actor,
      Begun: (one) => when(one.created),
      Note: (one) => <Words text={one.question ?? one.error?.message ?? ""} />,
    }}
  />
);

export const Operations = ({ tenant }: Place) => (
  <>
    <h1>Operations</h1>
    <History page={(query) => api.GET("/v1/tenants/{tenant}/operations", { params: { path: { tenant }, query } })}>
      {(operations) => <OperationTable tenant={tenant} operations={operations} />}
    </History>
  </>
);

export function OneOperation(place: Place) {
  const params = { path: { tenant: place.tenant, operation: place.name } };
  const operation = useData(() => data(api.GET("/v1/tenants/{tenant}/operations/{operation}", { params })), 2000);
  return (
    <Loaded from={operation}>
      {(one) => (
        <>
          <div class="title">
            <h1>
              {action(one)} <a href={link(place.tenant, "clusters", one.cluster)}>{one.cluster}</a>
            </h1>
            <State of={one.state} />
          </div>
          <Facts of={{ Tenant: place.tenant, By: one.actor, Begun: when(one.created), Ended: when(one.ended) }} />
          <Card>
            <Progress place={place} operation={one} />
          </Card>
        </>
      )}
    </Loaded>
  );
}

export function Launch({ tenant }: Place) {
  const [name, text] = [useRef<HTMLInputElement>(null), useRef<HTMLTextAreaElement>(null)];
  const suggested = useRef("");
  const suggestName = () => {
    const found = text.current?.value.match(/^cluster_name:\s*["']?([\w.-]+)/m)?.[1];
    if (found && name.current && [suggested.current, ""].includes(name.current.value)) {
      suggested.current = found;
      name.current.value = found;
    }
  };
  const read = async (file?: File) => {
    if (file && text.current) text.current.value = await file.text();
    suggestName();
  };
  const plan = async (field: (name: string) => string) => {
    const params = { path: { tenant, cluster: field("name").trim() } };
    const body = { file: { text: field("text"), label: "the cluster file" }, ask: true };
    const { id } = await data(api.POST("/v1/tenants/{tenant}/clusters/{cluster}/up", { params, body }));
    location.hash = link(tenant, "operations", id);
  };
  return (
    <>
      <h1>Launch a cluster</h1>
      <Card>
        <Form label="Show the plan" work={plan} column>
          <Quiet>
            <Words text="Nothing is changed until you agree to the plan. A file with `file_mounts` or variables needs `raylift up`." />
          </Quiet>
          <label>
            Open a file <input type="file" onChange={(event) => read(event.currentTarget.files?.[0])} />
          </label>
          <label>
            Cluster file <textarea ref={text} name="text" rows={16} required spellcheck={false} onInput={suggestName} />
          </label>
          <label>
            Cluster name <input ref={name} name="name" required />
          </label>
        </Form>
      </Card>
    </>
  );
}
