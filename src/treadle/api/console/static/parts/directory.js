// The agents and users that other pages refer to.

import { get } from "../lib/api.js";

/** All that the caller may use, workflows too. */
export async function listAgents(signal) {
  const agents = [];
  let pageToken = "";
  do {
    const page = await get("v1/agents", { pageToken }, { signal });
    agents.push(...(page.agents ?? []).map((agent) => ({ metadata: {}, ...agent })));
    pageToken = page.nextPageToken;
  } while (pageToken);
  return agents;
}

/** A function from an agent's id to its name. */
export function namer(agents, otherwise) {
  return (id) => agents.find((agent) => agent.id === id)?.name ?? otherwise;
}

/** The options of a call about the `user` of the address, which acts as them only if need be. */
export function asOwner({ query, caller, signal }) {
  const isOther = query.user && query.user !== caller.user;
  if (isOther && !caller.isOperator)
    throw new Error("Only an operator can see another user's data.");
  return { signal, user: isOther ? query.user : "" };
}
