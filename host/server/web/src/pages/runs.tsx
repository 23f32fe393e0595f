// Runs, and their attempts.

import { useRef } from "preact/hooks";
import { allPages, api, data } from "../api";
import { money, when } from "../format";
import { useData } from "../hooks";
import { Action } from "../parts/actions";
import { Card, Facts, Loaded, Log, Quiet, State, Table, Words } from "../parts/basics";
import { link, owns, type Place } from "../place";

const SHOWN_CHARACTERS = 200_000;

export function Runs({ tenant }: Place) {
  const runs = useData(
    () => allPages((query) => api.GET("/v1/tenants/{tenant}/runs", { params: { path: { tenant }, query } })),
    5000,
  );
  return (
    <>
      <h1>Runs</h1>
      <Card>
        <Loaded from={runs}>
          {(all) => (
            <Table
              rows={all.toReversed()}
              id={(run) => run.id ?? ""}
              empty={<Words text="There are no runs. `raylift run` starts one." />}
              columns={{
                Run: (run) => <a href={link(tenant, "runs", run.id ?? "")}>{run.id}</a>,
                State: (run) => <State of={run.state ?? "unknown"} />,
                By: (run) => run.submitted_by,
                Begun: (run) => when(run.created),
                Attempts: (run) => run.attempts?.length,
                Cost: (run) => money(run.cost),
                Command: (run) => <code>{run.command}</code>,
              }}
            />
          )}
        </Loaded>
      </Card>
    </>
  );
}

export function OneRun(place: Place) {
  const [path, read] = [{ tenant: place.tenant, run: place.name }, useRef({ bytes: 0, text: "" })];
  const output = useData(async () => {
    for (let { bytes, text } = read.current; ; ) {
      const part = await data(
        api.GET("/v1/tenants/{tenant}/runs/{run}/output", { params: { path, query: { log: bytes } } }),
      );
      [bytes, text] = [part.next.log ?? bytes, (text + part.text).slice(-SHOWN_CHARACTERS)];
      read.current = { bytes, text };
      if (part.text.length < 100_000) return { run: part.run, text };
    }
  });
  const cancel = (discard_results = false) =>
    api.POST("/v1/tenants/{tenant}/runs/{run}/cancel", { params: { path, query: { discard_results } } });
  return (
    <Loaded from={output}>
      {({ run, text }) => (
        <>
          <div class="title">
            <h1>Run {run.id}</h1>
            <State of={run.state ?? "unknown"} />
            {run.active && owns(place, run.owner) && (
              <div class="buttons">
                <Action
                  label="Cancel the run"
                  kind="danger"
                  work={() => cancel(run.download?.over_quota)}
                  question={`Cancel run ${run.id} in ${place.tenant}?`}
                >
                  {run.download?.over_quota
                    ? `Its results are too large to store. Any that you have not copied are lost with its cluster ${run.name}.`
                    : `Its job is stopped, its results so far are stored, and its cluster ${run.name} is removed. If the results are too large to store, the cluster is kept for up to 12 hours, and this page says so.`}
                </Action>
              </div>
            )}
          </div>
          <Facts
            of={{
              Command: <code>{run.command}</code>,
              By: run.submitted_by,
              Begun: when(run.created),
              Ended: when(run.ended),
              "Exit code": run.exit_code,
              Cost: money(run.cost),
              Reason: run.reason && <Words text={run.reason} />,
            }}
          />
          <Card title="Attempts">
            <Table
              rows={run.attempts ?? []}
              id={(attempt) => run.attempts?.indexOf(attempt) ?? 0}
              empty="It has made no attempt yet."
              columns={{
                Begun: (attempt) => when(attempt.started),
                Cluster: (attempt) => attempt.cluster,
                Where: (attempt) => `${attempt.provider} in ${attempt.location}`,
                Outcome: (attempt) => <State of={attempt.outcome ?? "running"} />,
                Cost: (attempt) => money(attempt.cost),
                Reason: (attempt) => <Words text={attempt.reason ?? ""} />,
              }}
            />
          </Card>
          <Card title="Log">
            {text ? <Log label="Log" lines={[text]} /> : <Quiet>The job has printed nothing.</Quiet>}
          </Card>
        </>
      )}
    </Loaded>
  );
}
