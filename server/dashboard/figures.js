// figures.js - the dashboard's arithmetic, and how it writes numbers.

export const sum = (values) => values.reduce((a, b) => a + b, 0);
export const subtract = (now, then) => now.map((value, i) => value - then[i]);

// How evenly a layer's assignments fall on its experts. Entropy is a share of its maximum.
export function balance(counts) {
  const total = sum(counts);
  const nats = -sum(counts.map((count) => (count ? (count / total) * Math.log(count / total) : 0)));
  return {
    total,
    mean: total / counts.length,
    max: Math.max(...counts),
    entropy: counts.length > 1 ? Math.abs(nats) / Math.log(counts.length) : 1,
    idle: counts.filter((count) => count === 0).length,
  };
}

// A quantile of the values that a histogram gained between two readings, interpolated inside its
// bucket. It is NaN if the histogram gained none.
function quantile(now, then, share) {
  const counts = subtract(now.counts, then.counts);
  let rank = share * sum(counts);
  for (const [i, count] of counts.entries()) {
    const low = now.bounds[Math.max(0, i - 1)];
    if (count > 0 && rank <= count) return low + (((now.bounds[i] ?? low) - low) * rank) / count;
    rank -= count;
  }
  return NaN;
}

// What happened between two replies of /v1/stats.
export function interval(now, then) {
  const seconds = now.uptime_seconds - then.uptime_seconds;
  const gained = (read) => read(now) - read(then);
  const batches = gained((stats) => stats.batches);
  return {
    time: now.uptime_seconds,
    tokens: gained((stats) => stats.tokens) / seconds,
    requests: gained((stats) => stats.latency_seconds.count) / seconds,
    refused: gained((stats) => stats.responses[503] ?? 0) / seconds,
    p50: quantile(now.latency_seconds, then.latency_seconds, 0.5),
    p99: quantile(now.latency_seconds, then.latency_seconds, 0.99),
    batchTokens: gained((stats) => stats.batch_tokens.sum) / batches,
    batchRequests: gained((stats) => stats.batch_requests.sum) / batches,
    queued: now.queue.tokens,
  };
}

const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const compact = (value) => (Number.isFinite(value) ? compactFormat.format(value) : "–");
export const whole = (value) => value.toLocaleString("en");
export const percent = (share) => `${(100 * share).toFixed(share < 0.01 ? 2 : 1)}%`;
export const milliseconds = (seconds) => compact(1000 * seconds);

export function bytes(count) {
  const scale = Math.max(0, Math.floor(Math.log2(count) / 10));
  return `${Number((count / 1024 ** scale).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][scale]}`;
}

// A standard normal random number, by the Box-Muller transform.
export const randomNormal = () =>
  Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
