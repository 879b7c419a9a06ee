// Where an agent's revisions stand, and what its checks and its canary have shown.

import { meter } from "../lib/charts.js";
import { h } from "../lib/dom.js";
import { count, dollars, duration, number, percent, shortHash } from "../lib/format.js";
import { icon } from "../lib/icons.js";
import { badge, card, facts, figures, hash, muted, notice, table, withCode } from "../lib/ui.js";
import { verbatim } from "./values.js";

const STAGES = {
  checking: "Goes live once its checks pass",
  failed: "Will not go live",
  canary: "Takes a share of the sessions",
  withdrawn: "Taken out of service",
};

export function standing({ live, disk, source, candidate, stage, note, errors = [] }) {
  const isTrouble = stage === "failed" || stage === "withdrawn";
  const ofFile = source && (disk === live ? source : `${source} is not what is live`);
  const onDisk = ofFile || (errors.length && !live ? "No file was accepted" : "It has no file");
  const items = errors.map((error) => h("li", h("code", error)));
  return [
    items.length > 0 &&
      notice(
        "bad",
        "The file was rejected",
        h("ul", items),
        live && h("p", "The last good revision serves meanwhile."),
      ),
    note &&
      notice(
        isTrouble ? "bad" : "warn",
        candidate ? `Revision ${shortHash(candidate)}: ${stage}` : "About the live revision",
        h("p.lines", withCode(note)),
      ),
    figures(
      [
        "Live",
        live ? hash(live) : muted("None"),
        live ? "Serves users" : "No revision has passed yet",
      ],
      [
        "Candidate",
        candidate ? [hash(candidate), badge(stage)] : muted("None"),
        STAGES[stage] ?? "Nothing is on its way",
      ],
      ["On disk", disk ? hash(disk) : muted("None"), onDisk],
    ),
  ];
}

export function checksCard(checks = [], revision, stage) {
  if (!checks.length) {
    const none = [
      "No results. Add cases under ",
      h("code", "spec.checks"),
      ", and an edit goes live only if it passes them.",
    ];
    return card(
      "Checks",
      null,
      h("p.body.muted", stage === "checking" ? h("span.working", "Running") : none),
    );
  }
  const passed = checks.filter((check) => check.passed).length;
  return card(
    "Checks",
    muted(`${passed} of ${checks.length} passed on `, hash(revision)),
    checks.map(checkRow),
  );
}

function checkRow({
  name,
  passed,
  runs = 0,
  passedRuns = 0,
  failures = [],
  answer,
  costUsd: cost = 0,
  seconds,
}) {
  return h(
    `details.check.${passed ? "good" : "bad"}`,
    { open: !passed },
    h(
      "summary",
      icon(passed ? "good" : "bad"),
      h("span.clip", name, h("span.unseen", passed ? ": passed" : ": failed")),
      facts(runs > 1 && `${passedRuns} of ${runs}`, duration(seconds), cost > 0 && dollars(cost)),
    ),
    h(
      "div.inside",
      failures.map((failure) => h("p", failure)),
      h("h4", "Answer"),
      verbatim(answer ?? "(none)"),
    ),
  );
}

export function canaryCard(canary) {
  if (!canary) return null;
  const { share, minTurns = 1, candidate = {}, live = {} } = canary;
  const turns = candidate.turns ?? 0;
  const measured =
    (show) =>
    ([, traffic]) =>
      traffic.turns ? show(traffic) : "–";
  return card(
    "Canary",
    muted(`${percent(share)} of sessions`),
    h(
      "div.body.progress",
      meter("Turns taken before the verdict", turns, minTurns),
      muted(`${number(turns)} of ${count(minTurns, "turn")}`),
    ),
    table(
      "Traffic",
      [
        ["Candidate", candidate],
        ["Live", live],
      ],
      {
        Revision: ([name]) => name,
        "Turns#": ([, traffic]) => number(traffic.turns),
        "Errors#": measured(({ errors = 0, turns }) => percent(errors / turns)),
        "Cost#": measured(({ meanCostUsd }) => (meanCostUsd ? dollars(meanCostUsd) : "–")),
        "p95#": measured(({ p95Seconds }) => duration(p95Seconds)),
      },
    ),
  );
}
