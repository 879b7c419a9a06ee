// A stored session as turns, each with the events that WatchTurn would give. The journal is read
// because it alone has all of them in one call, and ties each result to its tool call.

import { lines, route, stream } from "../lib/api.js";
import { number, sum } from "../lib/format.js";

const MOST_CHARACTERS = 256 * 1024;
const KINDS = { approval: "CALL", question: "QUESTION", unknown: "OUTCOME" };
const SPENDING = ["reply", "side_call", "failed_call", "stepped"];

/** Each is a Turn with `events`, the `numbers` of its entries, and no `state` while it is open. */
export async function readTurns(sessionId, user, agentName, options) {
  const turns = new Map();
  for await (const line of lines(pieces(sessionId, options))) {
    const entry = JSON.parse(line, (_, value) => (typeof value === "string" ? cut(value) : value));
    if (entry.question?.text !== undefined && !turns.has(entry.turn)) {
      const about = {
        id: `${sessionId}/${entry.turn}`,
        sessionId,
        user,
        agent: agentName(entry.agent_id),
      };
      const sums = { inputTokens: 0, outputTokens: 0, costUsd: 0 };
      turns.set(entry.turn, {
        ...about,
        ...sums,
        question: entry.question.text,
        createdAt: entry.at,
        events: [],
        numbers: [],
      });
    }
    const turn = turns.get(entry.turn);
    if (!turn) continue;
    addSpending(turn, entry);
    turn.numbers.push(entry.seq);
    turn.events.push(...eventsOf(entry, turn));
  }
  return [...turns.values()];
}

async function* pieces(sessionId, options) {
  for await (const { data = "" } of stream(
    route`treadle/v1/sessions/${sessionId}:export`,
    options,
  )) {
    yield Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  }
}

function cut(text) {
  if (text.length <= MOST_CHARACTERS) return text;
  const note = `[Cut. \`treadle sessions export\` has all ${number(text.length)} characters.]`;
  return `${text.slice(0, MOST_CHARACTERS)}\n${note}`;
}

function addSpending(turn, { kind, usage = {}, cost, unpriced }) {
  const isFree = !sum([usage.input, usage.output]);
  const isUnpriced =
    kind === "stepped" ? unpriced : SPENDING.includes(kind) && !isFree && typeof cost !== "number";
  turn.inputTokens += usage.input ?? 0;
  turn.outputTokens += usage.output ?? 0;
  turn.costUsd = isUnpriced || turn.costUsd === undefined ? undefined : turn.costUsd + (cost ?? 0);
}

function eventsOf(entry, turn) {
  const note = (text) => [{ note: { text } }];
  switch (entry.kind) {
    case "reply":
    case "concluded":
      turn.isIncomplete = Boolean(entry.stop) && !entry.calls;
      return [
        { textDelta: entry.text },
        { reply: { reasoning: entry.reasoning } },
        ...(entry.calls ?? []).map(toolStart),
      ];
    case "tool_result": {
      const { call_id: callId, name: tool, outcome, text, duration_ms: durationMs } = entry;
      return [{ toolEnded: { callId, tool, outcome, text, durationMs } }];
    }
    case "asked": {
      const { id, about, tool, question, arguments: argumentsJson } = entry;
      return [
        {
          asked: {
            id,
            kind: KINDS[about],
            tool,
            question,
            argumentsJson,
            user: turn.user,
            agent: turn.agent,
          },
        },
      ];
    }
    case "decided":
      return [
        {
          decided: { id: entry.id, verdict: entry.verdict, decidedBy: entry.by, text: entry.text },
        },
      ];
    case "notice":
      return note(entry.text);
    case "stepped":
      return note(
        `${entry.step}: ${entry.agent} ${entry.error ? `failed: ${entry.error.error}` : "has answered"}`,
      );
    case "compensation":
      return entry.outcome ? note(`Undoing with ${entry.tool}: ${entry.outcome}`) : [];
    case "ended":
      Object.assign(turn, {
        state: entry.outcome,
        updatedAt: entry.at,
        error: entry.error && { message: entry.error },
      });
      return [{ ended: turn }];
    default:
      return [];
  }
}

const toolStart = (call) => ({
  toolStarted: { callId: call.id, tool: call.name, argumentsJson: call.arguments, isStored: true },
});
