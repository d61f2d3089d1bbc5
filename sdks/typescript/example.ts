// Runs a toy simulator's lanes on a served policy that reads 4 numbers and gives 2.
//
//   node dist/example.js [HOST:PORT [ALIAS]]
//
// It prints each row's episode, step and action. docs/protocol.md has the rules that it follows.

import { PassThrough } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import { create } from "@bufbuild/protobuf";
import { ConnectError, createClient, decodeBinaryHeader } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import * as uuid from "uuid";
import * as pb from "./gen/motorpool/protos/policy_pb.js";

const [OBSERVATION_SIZE, ACTION_SIZE] = [4, 2];
const [NUM_LANES, NUM_TICKS, EPISODE_STEPS] = [3, 12, 5];
const [TIMEOUT_MS, MAX_ATTEMPTS] = [10_000, 20];

/** Stands in for a simulator. The second episode's sensor fails, which the server will notice. */
class Episode {
  static #count = 0;
  readonly #number = ++Episode.#count;
  readonly id = uuid.v7();
  step = 0;
  observation = new Float32Array(OBSERVATION_SIZE).map((_, i) => (this.#number - i) / 4);

  advance(action: Float32Array): void {
    this.observation = this.observation.map((x, i) => x / 2 + action[i % ACTION_SIZE]);
    if (++this.step === 3 && this.#number === 2) this.observation[0] = NaN;
  }
}

const [address = "127.0.0.1:7733", model = ""] = process.argv.slice(2);
const token = process.env.MOTORPOOL_TOKEN;
const headers: Record<string, string> = token ? { authorization: `Bearer ${token}` } : {};
const unary = { headers, timeoutMs: TIMEOUT_MS };
const transport = createGrpcTransport({ baseUrl: `http://${address}` });
const client = createClient(pb.PolicyService, transport);

const describe = (error?: pb.Error) => `${pb.ErrorKind[error?.kind ?? 0]}: ${error?.message}`;
const floats = (size: number) => ({
  tensors: [{ dtype: pb.DataType.FLOAT32, shape: [BigInt(size)] }],
});

// Typed arrays have the machine's byte order, which on x86 and Arm is the wire's.
const pack = (arrays: ArrayBufferView[]) =>
  Buffer.concat(arrays.map((a) => new Uint8Array(a.buffer, a.byteOffset, a.byteLength)));
const packIds = (episodes: Episode[]) => pack(episodes.map(({ id }) => uuid.parse(id)));

function encode(routeId: string, lanes: Episode[]): pb.PredictRequest {
  return create(pb.PredictRequestSchema, {
    routeId,
    episodeIds: packIds(lanes),
    steps: pack(lanes.map(({ step }) => BigInt64Array.of(BigInt(step)))),
    observations: [
      {
        dtype: pb.DataType.FLOAT32,
        shape: [lanes.length, OBSERVATION_SIZE],
        data: pack(lanes.map(({ observation }) => observation)),
      },
    ],
  });
}

/** Frame 0 of a row's chunk. It is copied, since a message's bytes may not be aligned. */
function firstFrame({ shape: [, frames], data }: pb.Tensor, row: number): Float32Array {
  const size = ACTION_SIZE * Float32Array.BYTES_PER_ELEMENT;
  const start = row * frames * size;
  return new Float32Array(Uint8Array.from(data.subarray(start, start + size)).buffer);
}

async function run(routeId: string): Promise<void> {
  const requests = new PassThrough({ objectMode: true });
  const replies = client.predictStream(requests, { headers })[Symbol.asyncIterator]();

  async function predict(request: pb.PredictRequest): Promise<pb.PredictResponse> {
    for (let attempt = 1; ; attempt++) {
      requests.write({ requests: [request], timeoutMs: TIMEOUT_MS });
      const reply = await replies.next();
      if (reply.done) throw new Error("the server closed the stream");
      const [{ result }] = reply.value.results;
      if (result.case === "prediction") return result.value;
      if (result.value?.kind !== pb.ErrorKind.OVERLOADED || attempt === MAX_ATTEMPTS) {
        throw new Error(describe(result.value));
      }
      await sleep(result.value.retryAfterMs);
    }
  }

  try {
    let lanes = Array.from({ length: NUM_LANES }, () => new Episode());
    for (let tick = 0; tick < NUM_TICKS; tick++) {
      const { actions, faults } = await predict(encode(routeId, lanes));

      // A row with a fault has no action. Its episode is given up, and the others go on.
      const ended: Episode[] = [];
      for (const [row, episode] of lanes.entries()) {
        const fault = faults.find((fault) => fault.row === row);
        if (fault) {
          console.error(describe(fault.error));
        } else {
          const action = firstFrame(actions[0], row);
          console.log(episode.id, episode.step, ...action);
          episode.advance(action);
        }
        if (fault || episode.step === EPISODE_STEPS) ended.push(episode);
      }

      if (ended.length > 0) await client.reset({ routeId, episodeIds: packIds(ended) }, unary);
      lanes = lanes.map((episode) => (ended.includes(episode) ? new Episode() : episode));
    }
  } finally {
    requests.end();
  }
  await replies.next(); // The stream's status, which is thrown unless it is OK.
}

try {
  // With the env's spaces declared, a policy that doesn't fit is refused here.
  const { routeId, spec } = await client.resolve(
    { model, observations: floats(OBSERVATION_SIZE), actions: floats(ACTION_SIZE), horizon: 1 },
    unary,
  );
  try {
    if (spec?.actions?.tensors[0].dtype !== pb.DataType.FLOAT32 || spec.ensemble !== undefined) {
      throw new Error("this example plays float32 actions, with no ensembling");
    }
    await run(routeId);
  } finally {
    // If this fails the route will expire, and an earlier error says more.
    await client.release({ routeId }, unary).catch(() => {});
  }
} catch (cause) {
  const { metadata, rawMessage } = ConnectError.from(cause);
  const typed = metadata.get("motorpool-error-bin");
  console.error(typed ? describe(decodeBinaryHeader(typed, pb.ErrorSchema)) : rawMessage);
  process.exitCode = 1;
}
