// The audit log, secrets and plugins.

import { allPages, api, type Schemas } from "../api";
import { when } from "../format";
import { useData } from "../hooks";
import { Action, Form } from "../parts/actions";
import { Card, Loaded, State, Table, Words } from "../parts/basics";
import { History } from "../parts/history";
import { may, type Place } from "../place";

export const Audit = ({ tenant }: Place) => (
  <>
    <h1>Audit</h1>
    <History page={(query) => api.GET("/v1/tenants/{tenant}/audit", { params: { path: { tenant }, query } })}>
      {(records) => (
        <Table
          rows={records}
          id={(record) => record.id}
          empty="The log is empty."
          columns={{
            Time: (record) => when(record.time),
            By: (record) => record.actor,
            Action: (record) => record.action,
            On: (record) => record.subject,
            Outcome: (record) => <State of={record.outcome} />,
            Detail: (record) => <Words text={record.detail} />,
          }}
        />
      )}
    </History>
  </>
);

export function Secrets({ tenant }: Place) {
  const names = useData(() =>
    allPages((query) => api.GET("/v1/tenants/{tenant}/secrets", { params: { path: { tenant }, query } })),
  );
  const of = (secret: string) => ({ path: { tenant, secret } });
  const set = (field: (name: string) => string) =>
    api.PUT("/v1/tenants/{tenant}/secrets/{secret}", {
      params: of(field("name").trim()),
      body: { value: field("value").replace(/\r?\n$/, "") },
    });
  const remove = (name: string) => (
    <Action
      label="Remove"
      kind="danger"
      question={`Remove the secret ${name} from ${tenant}?`}
      work={() => api.DELETE("/v1/tenants/{tenant}/secrets/{secret}", { params: of(name) })}
    >
      A cluster that needs it cannot be changed or deleted until it is stored again.
    </Action>
  );
  return (
    <>
      <h1>Secrets</h1>
      <Card title="Store a secret, or replace one">
        <Form label="Store" work={set}>
          <label>
            Name <input name="name" required />
          </label>
          <label>
            Value <textarea name="value" rows={1} required spellcheck={false} autocomplete="off" />
          </label>
        </Form>
      </Card>
      <Card>
        <Loaded from={names}>
          {(all) => (
            <Table
              rows={all}
              id={String}
              empty="There are no secrets."
              columns={{ Name: (name) => <code>{name}</code>, Action: remove }}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}

function Plugin({ place, plugin }: { place: Place; plugin: Schemas["Inspection"] }) {
  const params = { path: { tenant: place.tenant, plugin: plugin.name } };
  const toggle = ({ power, granted, description }: Schemas["PowerInfo"]) => {
    const [label, route] = granted ? (["Revoke", "revoke"] as const) : (["Grant", "grant"] as const);
    const work = () =>
      api.POST(`/v1/tenants/{tenant}/plugins/{plugin}/${route}`, { params, body: { powers: [power] } });
    return (
      <Action label={label} question={`${label} this permission of ${plugin.name} in ${place.tenant}?`} work={work}>
        <p>
          <Words text={description} />
        </p>
      </Action>
    );
  };
  return (
    <Card title={`${plugin.name} ${plugin.version}, ${plugin.builtin ? "built in" : "uploaded"}`}>
      <p>{plugin.description}</p>
      <Table
        rows={plugin.powers}
        id={(one) => one.power}
        empty="It asks for no permission."
        columns={{
          Permission: (one) => <code>{one.power}</code>,
          State: (one) => <State of={one.granted ? "granted" : "withheld"} />,
          Allows: (one) => <Words text={one.description} />,
          ...(may(place, "admin") && { Action: toggle }),
        }}
      />
    </Card>
  );
}

export function Plugins(place: Place) {
  const path = { tenant: place.tenant };
  const plugins = useData(
    () => allPages((query) => api.GET("/v1/tenants/{tenant}/plugins", { params: { path, query } })),
    30_000,
  );
  return (
    <>
      <h1>Plugins</h1>
      <Loaded from={plugins}>
        {(all) =>
          all
            .toSorted((a, b) => Number(a.builtin) - Number(b.builtin))
            .map((plugin) => <Plugin key={plugin.name} place={place} plugin={plugin} />)
        }
      </Loaded>
    </>
  );
}
