// The frame around the pages: who is signed in, and which tenant and page the address names.

import { type ComponentChildren, type FunctionComponent, render } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { allPages, api, data, type Failure, type Schemas, token } from "./api";
import { useData, useEvent } from "./hooks";
import { Audit, Plugins, Secrets } from "./pages/admin";
import { Cluster } from "./pages/cluster";
import { Clusters } from "./pages/clusters";
import { Launch, OneOperation, Operations } from "./pages/operations";
import { Tokens, Users } from "./pages/people";
import { Policy } from "./pages/policy";
import { OneRun, Runs } from "./pages/runs";
import { Approve, returnFromProvider, SignIn } from "./pages/sign_in";
import { Usage } from "./pages/usage";
import { FailedAction } from "./parts/actions";
import { Loaded, Quiet, Words } from "./parts/basics";
import { account, link, may, type Place, wordsOfAddress } from "./place";

interface Page {
  /** A page with no title has no tab. */
  title?: string;
  all: FunctionComponent<Place>;
  one?: FunctionComponent<Place>;
  isFor?: (place: Place) => boolean;
}

const forMembers = (place: Place) => may(place, "member");
const forAdmins = (place: Place) => may(place, "admin");

const PAGES = new Map<string, Page>([
  ["clusters", { title: "Clusters", all: Clusters, one: Cluster }],
  ["launch", { all: Launch, isFor: forMembers }],
  ["runs", { title: "Runs", all: Runs, one: OneRun, isFor: forMembers }],
  ["operations", { title: "Operations", all: Operations, one: OneOperation }],
  ["usage", { title: "Usage", all: Usage }],
  ["audit", { title: "Audit", all: Audit, isFor: forAdmins }],
  ["users", { title: "Users", all: Users, isFor: forAdmins }],
  ["tokens", { title: "Tokens", all: Tokens, isFor: (place) => forAdmins(place) || Boolean(place.me.user) }],
  ["secrets", { title: "Secrets", all: Secrets, isFor: forAdmins }],
  ["plugins", { title: "Plugins", all: Plugins }],
  ["policy", { title: "Policy", all: Policy }],
]);

interface Session {
  me: Schemas["Token"];
  /** By tenant. */
  roles: Map<string, Schemas["Role"]>;
}

async function loadSession(): Promise<Session> {
  const me = await data(api.GET("/v1/me"));
  if (me.tenant) return { me, roles: new Map(Object.entries({ ...me.roles, [me.tenant]: me.role })) };
  const tenants = await allPages((query) => api.GET("/v1/tenants", { params: { query } }));
  return { me, roles: new Map(tenants.map(({ name }) => [name, me.role])) };
}

function Frame({
  bar,
  tabs,
  children,
}: {
  bar?: ComponentChildren;
  tabs?: ComponentChildren;
  children: ComponentChildren;
}) {
  const main = useRef<HTMLElement>(null);
  useEvent("hashchange", () => main.current?.focus({ preventScroll: true }));
  return (
    <>
      <header>
        <div class="title">
          <a class="brand" href="#/">
            <img src="/icon.svg" alt="" width="24" height="24" /> raylift
          </a>
          {bar}
        </div>
        {tabs && <nav aria-label="Pages">{tabs}</nav>}
      </header>
      <FailedAction />
      <main ref={main} tabIndex={-1} class="stack">
        {children}
      </main>
    </>
  );
}

const Notice = ({ title, text }: { title: string; text: string }) => (
  <>
    <h1>{title}</h1>
    <Quiet>
      <Words text={text} />
    </Quiet>
  </>
);

function content({ me, roles }: Session, [tenant, word = "clusters", name = ""]: string[]) {
  if (tenant === "-" && word === "approve") return <Approve key={name} me={me} code={name} />;
  if (!tenant) return <Notice title="No tenants" text="Make one with `raylift tenant set`." />;
  const [role, page] = [roles.get(tenant), PAGES.get(word)];
  if (!role)
    return <Notice title="Another tenant" text={`This link is for the tenant ${tenant}, in which you have no role.`} />;
  const place = { tenant, name, me, role };
  if (!page || page.isFor?.(place) === false)
    return <Notice title="No such page" text={`There is no such page for the role ${role}.`} />;
  const View = (name && page.one) || page.all;
  // The key ends all that the last page had, such as its data and an open confirmation.
  return <View key={link(tenant, word, name)} {...place} />;
}

function SignedIn() {
  const [words, setWords] = useState(wordsOfAddress);
  useEvent("hashchange", () => setWords(wordsOfAddress()));
  const session = useData(loadSession, 5000);
  const [tenant = "", word = "clusters", name = ""] = words;
  const first = session.value?.roles.keys().next().value;
  useEffect(() => {
    if (!tenant && first) location.replace(link(first, "clusters"));
    document.title = [name, PAGES.get(word)?.title, tenant, "raylift"].filter(Boolean).join(" · ");
  }, [tenant, word, name, first]);
  const signOut = async () => {
    if (session.value?.me.session) await api.DELETE("/v1/me").catch(() => {});
    token.set(null);
  };
  const signOutButton = (
    <button type="button" onClick={signOut}>
      Sign out
    </button>
  );
  if (!session.value || (!tenant && first))
    return (
      <Frame bar={signOutButton}>
        <Loaded from={session}>{() => null}</Loaded>
      </Frame>
    );
  const [{ me, roles }, role] = [session.value, session.value.roles.get(tenant)];
  const bar = (
    <>
      <select
        aria-label="Tenant"
        value={role ? tenant : ""}
        onChange={(event) => location.assign(link(event.currentTarget.value, "clusters"))}
      >
        {!role && (
          <option value="" disabled>
            Choose a tenant
          </option>
        )}
        {[...roles.keys()].map((one) => (
          <option key={one}>{one}</option>
        ))}
      </select>
      <span class="quiet end">
        {account(me)}, {role ?? me.role}
      </span>
      {signOutButton}
    </>
  );
  const tabs =
    role &&
    [...PAGES]
      .filter(([, page]) => page.title && page.isFor?.({ tenant, name, me, role }) !== false)
      .map(([own, page]) => (
        <a key={own} href={link(tenant, own)} aria-current={own === word ? "page" : undefined}>
          {page.title}
        </a>
      ));
  return (
    <Frame bar={bar} tabs={tabs}>
      {content(session.value, words)}
    </Frame>
  );
}

function App({ failure }: { failure?: Failure }) {
  const [state, setState] = useState({ secret: token.get(), why: failure });
  useEvent("token", (event) => setState({ secret: token.get(), why: (event as CustomEvent).detail }));
  return state.secret ? (
    <SignedIn key={state.secret} />
  ) : (
    <Frame>
      <SignIn why={state.why} />
    </Frame>
  );
}

render(<App failure={await returnFromProvider()} />, document.getElementById("app") ?? document.body);
