// Signing in, and giving a terminal a session.

import { useState } from "preact/hooks";
import { api, asFailure, data, type Failure, type Schemas, token } from "../api";
import { useData } from "../hooks";
import { Action, Form } from "../parts/actions";
import { Problem, Quiet } from "../parts/basics";
import { account } from "../place";

async function leaveForProvider() {
  const { url, ticket } = await data(api.POST("/v1/sign-in/start"));
  sessionStorage.setItem("sign-in", JSON.stringify({ ticket, hash: location.hash }));
  location.assign(url);
}

/** Where the identity provider has sent the browser back, this finishes the sign-in, and gives why it has failed. */
export async function returnFromProvider(): Promise<Failure | undefined> {
  const [query, begun] = [new URLSearchParams(location.search), sessionStorage.getItem("sign-in")];
  if (!query.has("state")) return;
  const { ticket, hash = "" } = JSON.parse(begun ?? "{}");
  sessionStorage.removeItem("sign-in");
  history.replaceState(null, "", location.pathname + hash);
  try {
    if (!ticket) throw "this sign-in was begun in another tab";
    if (!query.has("code"))
      throw `the identity provider has refused: ${query.get("error_description") ?? query.get("error")}`;
    const body = { ticket, code: query.get("code") ?? "", state: query.get("state") ?? "" };
    token.set((await data(api.POST("/v1/sign-in/finish", { body }))).secret);
  } catch (error) {
    return asFailure(error);
  }
}

export function SignIn({ why }: { why?: Failure }) {
  const methods = useData(() => data(api.GET("/v1/sign-in")), 60_000);
  return (
    <section class="alone stack">
      <h1>Sign in</h1>
      {why && (
        <div role="alert">
          <Problem of={why} />
        </div>
      )}
      {methods.value?.single_sign_on && <Action label="Use single sign-on" kind="primary" work={leaveForProvider} />}
      <Form label="Sign in" column work={async (field) => token.set(field("token").trim())}>
        <label>
          Token <input name="token" type="password" required pattern="\s*[!-~]+\s*" autocomplete="off" />
        </label>
      </Form>
      <Quiet>This tab stays signed in until it closes.</Quiet>
    </section>
  );
}

export function Approve({ me, code }: { me: Schemas["Token"]; code: string }) {
  const [isApproved, setApproved] = useState(false);
  const approve = () => api.POST("/v1/sign-in/approve", { body: { code } }).then(() => setApproved(true));
  return (
    <section class="alone stack">
      <h1>{isApproved ? "Approved" : "Sign in a terminal"}</h1>
      {isApproved ? (
        <p>You can go back to your terminal.</p>
      ) : (
        <>
          <p>
            Approve only if you have just run <code>raylift login</code> yourself, and it shows <b>{code}</b>. Whoever
            ran it can then act as {account(me)}.
          </p>
          <Action label="Approve" kind="primary" work={approve} />
        </>
      )}
    </section>
  );
}
