// Buttons, forms and confirmations. Whatever fails is reported at the top of the window.

import type { ComponentChildren } from "preact";
import { useEffect, useId, useRef, useState } from "preact/hooks";
import { asFailure, type Failure } from "../api";
import { refreshAll, useEvent } from "../hooks";
import { Problem } from "./basics";

type Work = () => Promise<unknown>;

const report = (failure?: Failure) => dispatchEvent(new CustomEvent("failure", { detail: failure }));

export function FailedAction() {
  const [failure, setFailure] = useState<Failure | null>(null);
  useEvent("failure", (event) => setFailure((event as CustomEvent).detail));
  useEvent("hashchange", () => setFailure(null));
  return (
    <div role="alert" class="toast">
      {failure && (
        <div class="banner">
          <Problem of={failure} />
          <button type="button" onClick={() => setFailure(null)}>
            Dismiss
          </button>
        </div>
      )}
    </div>
  );
}

/** A busy button is not disabled, which would take the focus from it. */
function useWork(): [boolean, (work: Work) => Promise<void>] {
  const [isBusy, setBusy] = useState(false);
  const run = async (work: Work) => {
    if (isBusy) return;
    report();
    setBusy(true);
    await work().catch((error) => report(asFailure(error)));
    setBusy(false);
    refreshAll();
  };
  return [isBusy, run];
}

interface ActionProps {
  label: string;
  kind?: "primary" | "danger";
  work: Work;
  /** With a question, the work waits for a confirmation, which shows the children. */
  question?: string;
  children?: ComponentChildren;
}

function Confirmation({
  label,
  kind,
  question,
  children,
  onAnswer,
}: ActionProps & { onAnswer: (yes: boolean) => void }) {
  const [dialog, id] = [useRef<HTMLDialogElement>(null), useId()];
  useEffect(() => dialog.current?.showModal(), [dialog]);
  return (
    <dialog ref={dialog} aria-labelledby={id} onClose={() => onAnswer(dialog.current?.returnValue === "yes")}>
      <h2 id={id}>{question}</h2>
      <div class="stack">{children}</div>
      <div class="buttons">
        <button type="button" onClick={() => dialog.current?.close()}>
          Cancel
        </button>
        <button type="button" class={kind ?? "primary"} onClick={() => dialog.current?.close("yes")}>
          {label}
        </button>
      </div>
    </dialog>
  );
}

export function Action(props: ActionProps) {
  const [[isBusy, run], [isAsking, setAsking]] = [useWork(), useState(false)];
  const onAnswer = (yes: boolean) => {
    setAsking(false);
    if (yes) run(props.work);
  };
  const onClick = () => (props.question ? setAsking(true) : run(props.work));
  return (
    <>
      <button type="button" class={props.kind} aria-busy={isBusy} onClick={onClick}>
        {props.label}
      </button>
      {isAsking && <Confirmation {...props} onAnswer={onAnswer} />}
    </>
  );
}

interface FormProps {
  label: string;
  work: (field: (name: string) => string, form: FormData) => Promise<unknown>;
  column?: boolean;
  children: ComponentChildren;
}

/** It is emptied once its work is done, and keeps what was typed after a failure. */
export function Form({ label, work, column, children }: FormProps) {
  const [[isBusy, run], form] = [useWork(), useRef<HTMLFormElement>(null)];
  const onSubmit = (event: Event) => {
    event.preventDefault();
    const fields = new FormData(form.current ?? undefined);
    run(() => work((name) => String(fields.get(name) ?? ""), fields).then(() => form.current?.reset()));
  };
  return (
    <form ref={form} class={column ? "stack" : "fields"} onSubmit={onSubmit}>
      {children}
      <button type="submit" class="primary" aria-busy={isBusy}>
        {label}
      </button>
    </form>
  );
}
