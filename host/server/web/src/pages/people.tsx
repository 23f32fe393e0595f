// Users and tokens.

import { useState } from "preact/hooks";
import { allPages, api, data, type Schemas } from "../api";
import { when } from "../format";
import { useData } from "../hooks";
import { Action, Form } from "../parts/actions";
import { Card, Loaded, Quiet, State, Table } from "../parts/basics";
import { inTenant, may, type Place } from "../place";

const ROLES = ["member", "viewer", "admin"] as const;

export function Users({ tenant }: Place) {
  const users = useData(() =>
    allPages((query) => api.GET("/v1/tenants/{tenant}/users", { params: { path: { tenant }, query } })),
  );
  const of = (user: string) => ({ path: { tenant, user } });
  const set = (field: (name: string) => string) =>
    api.PUT("/v1/tenants/{tenant}/users/{user}", {
      params: of(field("name").trim()),
      body: { role: ROLES.find((role) => role === field("role")) ?? null },
    });
  const remove = ({ name }: Schemas["User"]) => (
    <Action
      label="Remove"
      kind="danger"
      question={`Remove ${name} from ${tenant}?`}
      work={() => api.DELETE("/v1/tenants/{tenant}/users/{user}", { params: of(name) })}
    >
      Their tokens and open streams end, and their groups no longer let them in. Their clusters keep running.
    </Action>
  );
  return (
    <>
      <h1>Users</h1>
      <Card title="Add a user, or change a role">
        <Form label="Save" work={set}>
          <label>
            Name <input name="name" required />
          </label>
          <label>
            Role
            <select name="role">
              {[...ROLES, "by their groups"].map((role) => (
                <option key={role}>{role}</option>
              ))}
            </select>
          </label>
        </Form>
      </Card>
      <Card>
        <Loaded from={users}>
          {(all) => (
            <Table
              rows={all}
              id={(user) => user.name}
              empty="The tenant has no users."
              columns={{
                Name: (user) => user.name,
                Role: (user) =>
                  user.removed ? "removed" : `${user.role ?? "none"}${user.from_groups ? ", by group" : ""}`,
                "Last sign-in": (user) => when(user.signed_in) || "never",
                Action: (user) => !user.removed && remove(user),
              }}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}

const stateOf = (token: Schemas["Token"]) =>
  token.revoked ? "revoked" : new Date(token.expires) < new Date() ? "expired" : "active";

export function Tokens(place: Place) {
  const { tenant } = place;
  const [made, setMade] = useState<Schemas["NewToken"] | null>(null);
  const isAdmin = may(place, "admin");
  const root = isAdmin ? "/v1/tenants/{tenant}/tokens" : "/v1/tenants/{tenant}/my-tokens";
  const tokens = useData(() => allPages((query) => api.GET(root, { params: { path: { tenant }, query } })));
  const make = async (field: (name: string) => string) => {
    const role = ROLES.find((one) => one === field("role")) ?? "viewer";
    const body = {
      name: field("name"),
      role,
      user: field("user").trim() || null,
      lifetime_s: Number(field("days")) * 86_400,
    };
    setMade(await data(api.POST(root, { ...inTenant(tenant), body })));
  };
  const revoke = ({ id, name }: Schemas["Token"]) => (
    <Action
      label="Revoke"
      kind="danger"
      question={`Revoke the token ${name} in ${tenant}?`}
      work={() => api.DELETE(`${root}/{token}`, { params: { path: { tenant, token: id } } })}
    >
      Whatever uses it is refused from now on.
    </Action>
  );
  return (
    <>
      <h1>{isAdmin ? "Tokens" : "Your tokens"}</h1>
      <Card title="Make a token">
        <Form label="Make" work={make}>
          <label>
            Name <input name="name" required />
          </label>
          {isAdmin && (
            <label>
              User <input name="user" placeholder="none: a service account" />
            </label>
          )}
          <label>
            Role
            <select name="role">
              {ROLES.filter((role) => may(place, role)).map((role) => (
                <option key={role}>{role}</option>
              ))}
            </select>
          </label>
          <label>
            Days <input name="days" type="number" min="1" max="366" defaultValue="90" required />
          </label>
        </Form>
        {made && (
          <div role="status">
            <Quiet>Copy the token {made.name} now. It is not shown again.</Quiet>
            <code>{made.secret}</code>
          </div>
        )}
      </Card>
      <Card>
        <Loaded from={tokens}>
          {(all) => (
            <Table
              rows={all}
              id={(token) => token.id}
              empty="There are no tokens."
              columns={{
                Name: (token) => token.name,
                "Acts as": (token) => token.user ?? "a service account",
                Role: (token) => token.role,
                State: (token) => <State of={stateOf(token)} />,
                Expires: (token) => when(token.expires),
                Action: (token) => stateOf(token) === "active" && revoke(token),
              }}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}
