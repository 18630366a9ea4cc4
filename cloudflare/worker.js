// Tidegate's store on Cloudflare. It keeps opaque records, and the Python client decides.
//
//   POST /v1/objects/NAME   compare and swap the record of one Durable Object
//   POST /v1/kv/read        list every process's share of one counter
//   POST /v1/kv/write       write one process's shares
//
// Bodies are JSON, records are base64, and times are milliseconds.

import { DurableObject } from "cloudflare:workers";

const LONGEST_BODY = 1_500_000;
const LONGEST_RECORD = 1_400_000;
const LONGEST_LIFE = 101 * 366 * 86_400_000;

const LONGEST_QUEUE = 128;
const LONGEST_WAIT = 10_000;
const TURN = 500; // how long a loser has the record to itself
const OLDEST_GUESS = 500; // how far a client's guess may lag the object's clock

const LONGEST_SHARE = 1000; // KV allows 1,024 bytes of metadata
const MOST_SHARES_WRITTEN = 100;
const MOST_PAGES = 20;
const SHORTEST_TTL = 60; // seconds

const NAME = /^[\w.:-]{1,160}$/;
const BASE64 = /^[A-Za-z0-9+/]*={0,2}$/;
const ABSENT = { record: "", version: "", expires: 0, keepUntil: 0 };

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const text = (pattern, longest) => (value) =>
  typeof value === "string" && value.length <= longest && pattern.test(value);
const whole = (most) => (value) => Number.isSafeInteger(value) && value >= 0 && value <= most;
const optional = (valid) => (value) => value === undefined || valid(value);
const isName = text(NAME, Infinity);
const isTag = text(/^[\w-]*$/, 36);
const isTime = whole(Number.MAX_SAFE_INTEGER);

const WRITE = {
  over: isTag,
  record: text(BASE64, LONGEST_RECORD),
  at: isTime,
  ownClock: (value) => typeof value === "boolean",
  expires: isTime,
  life: whole(LONGEST_LIFE),
  wait: whole(LONGEST_WAIT),
};
const SWAP = { turn: optional(isTag), write: optional((write) => checked(write, WRITE)) };
const SHARE = { name: isName, record: text(BASE64, LONGEST_SHARE), life: whole(LONGEST_LIFE) };
const KV_READ = { prefix: isName };
const KV_WRITE = { shares: (list) => Array.isArray(list) && list.length <= MOST_SHARES_WRITTEN };

function checked(value, fields) {
  if (value?.constructor !== Object) throw new Refusal(400, "an object is required");
  for (const [name, valid] of Object.entries(fields)) {
    if (!valid(value[name])) throw new Refusal(400, `${name} is missing or out of bounds`);
  }
  return value;
}

function parsed(body, fields) {
  let value;
  try {
    value = JSON.parse(body);
  } catch {
    throw new Refusal(400, "the body is not JSON");
  }
  return checked(value, fields);
}

/** One record. Its storage calls are synchronous, so nothing comes between a read and a write. */
export class TidegateRecord extends DurableObject {
  #turn = null;
  #queue = [];

  /**
   * Carry out `write` if the record is still the version it was worked out `over`. Otherwise answer
   * with the record and a `turn`, for which other writers wait. Without `write`, only read.
   * Takes and returns JSON text, which every kind of binding carries alike.
   */
  async swap(body) {
    return JSON.stringify(await this.#swap(parsed(body, SWAP)));
  }

  async alarm() {
    const { keepUntil } = this.#stored();
    const { storage } = this.ctx;
    await (keepUntil > Date.now() ? storage.setAlarm(keepUntil) : storage.deleteAll());
  }

  async #swap({ turn, write }) {
    const mine = turn !== undefined && turn === this.#turn?.id;
    if (!write) {
      if (mine) this.#passTurn();
      return this.#read();
    }
    if (!mine && !(await this.#waitForTurn(write.wait))) return { busy: true };

    const { over, record, at, ownClock, expires, life } = write;
    const now = Date.now();
    const before = this.#stored();
    // A client that was given a turn has just been told the time, however slow its link.
    const timely = ownClock || turn !== undefined || (now - OLDEST_GUESS <= at && at <= now);
    if (!timely || over !== (before.expires > at ? before.version : "")) {
      return { ...this.#read(), turn: this.#turn.id };
    }
    const version = crypto.randomUUID();
    const keepUntil = now + life;
    this.ctx.storage.kv.put("record", { record, version, expires, keepUntil });
    this.#passTurn();
    // Setting an alarm is a billed write, so an early one is left to ring and set the next.
    const alarm = await this.ctx.storage.getAlarm();
    if (alarm === null || alarm > keepUntil) await this.ctx.storage.setAlarm(keepUntil);
    return { version, expires, now };
  }

  #stored() {
    return this.ctx.storage.kv.get("record") ?? ABSENT;
  }

  #read() {
    const { record, version, expires } = this.#stored();
    return { record, version, expires, now: Date.now() };
  }

  #waitForTurn(wait) {
    if (!this.#turn) {
      this.#startTurn();
      return true;
    }
    if (this.#queue.length >= LONGEST_QUEUE) return false;
    return new Promise((resolve) => {
      const timer = setTimeout(() => {
        this.#queue.splice(this.#queue.indexOf(waiter), 1);
        resolve(false);
      }, wait);
      const waiter = { resolve, timer };
      this.#queue.push(waiter);
    });
  }

  #startTurn() {
    this.#turn = { id: crypto.randomUUID(), timer: setTimeout(() => this.#passTurn(), TURN) };
  }

  #passTurn() {
    clearTimeout(this.#turn.timer);
    this.#turn = null;
    const next = this.#queue.shift();
    if (next) {
      clearTimeout(next.timer);
      this.#startTurn();
      next.resolve(true);
    }
  }
}

async function swap(records, name, body) {
  if (!isName(name)) throw new Refusal(400, "the object's name is out of bounds");
  parsed(body, SWAP);
  try {
    return await records.getByName(name).swap(body);
  } catch (error) {
    // A flood on one key must not look like an outage, which would switch the limit off.
    if (error.overloaded) return JSON.stringify({ busy: true });
    throw error;
  }
}

// A share is kept as metadata, so that one listing returns them all.
async function readShares(kv, { prefix }) {
  const shares = {};
  let cursor;
  for (let pages = 0; pages < MOST_PAGES; pages++) {
    const page = await kv.list({ prefix, cursor });
    for (const { name, metadata } of page.keys) shares[name] = metadata ?? "";
    if (page.list_complete) return { shares, now: Date.now() };
    cursor = page.cursor;
  }
  throw new Refusal(507, "too many processes have counted this key; use Durable Objects");
}

async function writeShares(kv, { shares }) {
  for (const share of shares) checked(share, SHARE);
  const results = await Promise.allSettled(
    shares.map(({ name, record, life }) =>
      kv.put(name, "", { metadata: record, expirationTtl: SHORTEST_TTL + Math.ceil(life / 1000) }),
    ),
  );
  return { written: results.map(({ status }) => status === "fulfilled") };
}

const digest = (value) => crypto.subtle.digest("SHA-256", new TextEncoder().encode(value));

async function authorize(request, token) {
  if (!token) throw new Refusal(403, "the Worker has no TIDEGATE_TOKEN secret");
  // Digests are of one length, so the comparison reveals neither the token nor its length.
  const [given, wanted] = await Promise.all([
    digest(request.headers.get("Authorization") ?? ""),
    digest(`Bearer ${token.trim()}`),
  ]);
  if (!crypto.subtle.timingSafeEqual(given, wanted)) {
    throw new Refusal(401, "the token is not the Worker's TIDEGATE_TOKEN");
  }
}

async function answer(request, env) {
  await authorize(request, env.TIDEGATE_TOKEN);
  if (request.method !== "POST") throw new Refusal(405, "only POST is served");
  const length = request.headers.get("Content-Length");
  if (length === null) throw new Refusal(411, "Content-Length is required");
  if (Number(length) > LONGEST_BODY) throw new Refusal(413, "the body is too long");

  const body = await request.text();
  const path = new URL(request.url).pathname;
  if (path.startsWith("/v1/objects/")) {
    return swap(env.RECORDS, path.slice("/v1/objects/".length), body);
  }
  if (path === "/v1/kv/read") {
    return JSON.stringify(await readShares(env.SHARES, parsed(body, KV_READ)));
  }
  if (path === "/v1/kv/write") {
    return JSON.stringify(await writeShares(env.SHARES, parsed(body, KV_WRITE)));
  }
  throw new Refusal(404, "no such path; deploy the Worker of this Tidegate release");
}

export default {
  async fetch(request, env) {
    try {
      const headers = { "Content-Type": "application/json" };
      return new Response(await answer(request, env), { headers });
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      return Response.json({ error: error.message }, { status: error.status });
    }
  },
};
