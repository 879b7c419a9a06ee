// Keeping a page current. Never poll a call that the server audits.

const SLOWEST = 12; // times the usual pause

/**
 * Runs `look` every so many seconds while the tab is in view, until the signal aborts or it returns
 * false. A refusal ends it too, and goes to `refused`: asking again would only fill the audit log.
 */
export async function poll(signal, seconds, look, refused) {
  let slowness = 1;
  while (await pause(seconds * slowness, signal)) {
    if (document.hidden) continue;
    try {
      if ((await look()) === false) return;
    } catch (error) {
      // The rest of a rate limit is left for what the person does.
      if (error.status === 429) slowness = Math.min(slowness * 3, SLOWEST);
      else if (error.status < 500) return refused?.(error);
    }
  }
}

async function pause(seconds, signal) {
  await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  return !signal.aborted;
}
