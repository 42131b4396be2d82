// Runs cells of JavaScript, one at a time. V8's own REPL mode gives them top-level await, a value, and
// the right to declare a name again.
"use strict";

const fs = require("fs");
const inspector = require("inspector");
const net = require("net");
const readline = require("readline");
const util = require("util");
const vm = require("vm");

// A cell may declare any global name anew.
const { Buffer, Error, JSON, Math, Object, Promise, process, setImmediate } = globalThis;

const MAX_MESSAGE = 7 << 20;
const MAX_TEXT = 256 << 10;
const IMPORT = "__torporImport";
const STATEMENT = /import\s*(?:([^'"`;()]+?)\s*from\s*)?('[^'\n]*'|"[^"\n]*")(?:\s*with\s*(\{[^}]*\}))?/y;

const session = new inspector.Session();
let count = 0;
let interrupt = () => {};
let received;

/** Call V8. The answer comes at once, unless the call awaits something. */
function post(method, params) {
  let answer;
  session.post(method, params, (_, given) => (answer = given));
  return answer;
}

/** The value that V8 describes. */
function valueOf({ objectId, value, unserializableValue }) {
  post("Runtime.callFunctionOn", {
    objectId: post("Runtime.evaluate", { expression: IMPORT, objectGroup: "cell" }).result.objectId,
    functionDeclaration: "function (value) { this.receive(value) }",
    arguments: [{ objectId, value, unserializableValue }],
  });
  return received;
}

/** Where the first syntax error is, or -1. */
function errorAt(code) {
  const expression = `(async () => {\n${code}\n})`;
  const error = post("Runtime.compileScript", { expression, sourceURL: "", persistScript: false }).exceptionDetails;
  if (!error) return -1;
  const before = code.split(/[\r\n\u2028\u2029]/).slice(0, Math.max(0, error.lineNumber - 1));
  return before.reduce((sum, line) => sum + line.length + 1, error.columnNumber);
}

/** The declarations that do what an import statement does. */
function declarations([statement, clause = "", name, attributes]) {
  const loaded = `await ${IMPORT}(${name}${attributes ? `, { with: ${attributes} }` : ""})`;
  const parts = (clause.match(/\{[^}]*\}|[^,\s][^,]*/g) ?? []).map((part) => {
    if (part[0] === "{") return part.replace(/([\w$])\s+as\s+/g, "$1: ");
    return part[0] === "*" ? part.replace(/\*\s*as/, "") : `{ default: ${part} }`;
  });
  const text = parts.length ? `const ${parts.map((part) => `${part} = ${loaded}`).join(", ")}` : `void ${loaded}`;
  const lines = (each) => each.split("\n").length;
  return `${text};${"\n".repeat(Math.max(0, lines(statement) - lines(text)))}`;
}

/** Rewrite imports, which only a module may have. The compiler tells them from the same words in a string. */
function withoutImports(code) {
  if (!/\bimport\b/.test(code)) return code;
  const replaced = (at, length, text) => code.slice(0, at) + text + code.slice(at + length);
  for (let found; (STATEMENT.lastIndex = errorAt(code)) >= 0 && (found = STATEMENT.exec(code)); ) {
    code = replaced(found.index, found[0].length, declarations(found));
  }
  for (const { index } of [...code.matchAll(/\bimport(?=\s*\()/g)].reverse()) {
    const isCall = errorAt(replaced(index, 6, "@")) >= 0 && errorAt(replaced(index, 6, "(0)")) < 0;
    if (isCall) code = replaced(index, 6, IMPORT);
  }
  return code;
}

/** Run a cell. Its value comes back in a list, and a promise is awaited first. */
function evaluate(code) {
  return new Promise((resolve, reject) => {
    const cell = ++count;
    const done = (error, answer) => {
      if (cell !== count || error) return error && setImmediate(reject, error);
      if (answer.exceptionDetails) return reject(valueOf(answer.exceptionDetails.exception ?? {}));
      const value = valueOf(answer.result);
      resolve(util.types.isPromise(value) ? value.then((settled) => [settled]) : [value]);
    };
    const begin = () => {
      const expression = `${withoutImports(code)}\n//# sourceURL=cell-${cell}`;
      session.post("Runtime.evaluate", { expression, replMode: true, objectGroup: "cell" }, done);
    };
    // Only inside this call can a signal stop code that never yields.
    globalThis[IMPORT].begin = begin;
    vm.runInThisContext(`${IMPORT}.begin()`, { breakOnSigint: true });
  });
}

function result(value) {
  const message = { type: "result", is_main_result: true, text: util.inspect(value, { maxStringLength: null }) };
  try {
    const copy = typeof value === "object" && value && JSON.parse(JSON.stringify(value));
    if (copy && util.isDeepStrictEqual(copy, value)) message.json = copy;
  } catch {} // it has a cycle, or a BigInt
  const fits = () => Buffer.byteLength(JSON.stringify(message)) <= MAX_MESSAGE;
  if (!fits()) Object.assign(message, { json: undefined, truncated: true });
  if (!fits()) message.text = message.text.slice(0, MAX_TEXT);
  return message;
}

function failure(thrown) {
  if (thrown?.code === "ERR_SCRIPT_EXECUTION_INTERRUPTED") thrown = interruption();
  const isError = util.types.isNativeError(thrown) || thrown instanceof Error;
  const value = isError ? `${thrown.message}` : util.format("%s", thrown);
  const name = isError ? `${thrown.name}` : "Error";
  const lines = `${(isError && thrown.stack) || `${name}: ${value}`}`.split("\n");
  const own = lines.findIndex((line) => /^ +at .*(node:inspector|\/\.torpor\/)/.test(line));
  const traceback = `${lines.slice(0, own < 0 ? undefined : own).join("\n")}\n`;
  const cut = (text) => text.slice(0, MAX_TEXT);
  return { type: "error", name: cut(name), value: cut(value), traceback: cut(traceback) };
}

function interruption() {
  return Object.assign(new Error("the cell was interrupted"), { name: "Interrupted", stack: "" });
}

/** Give Math.random a new state. V8's own generator cannot be seeded again, so this one (sfc32) replaces it. */
function reseed() {
  const state = new Uint32Array(4);
  const source = fs.openSync("/dev/urandom");
  fs.readSync(source, state);
  fs.closeSync(source);
  const next = () => {
    const [a, b, c] = state;
    const drawn = (a + b + state[3]++) >>> 0;
    state[0] = b ^ (b >>> 9);
    state[1] = c + (c << 3);
    state[2] = ((c << 21) | (c >>> 11)) + drawn;
    return drawn;
  };
  Math.random = () => ((next() >>> 11) * 2 ** 32 + next()) / 2 ** 53;
}

/** Set or unset environment variables, and return their former values. */
function setVariables(values) {
  const former = {};
  for (const [name, value] of Object.entries(values)) {
    former[name] = process.env[name] ?? null;
    if (value === null) delete process.env[name];
    else process.env[name] = value;
  }
  return former;
}

module.exports = async function serve(load) {
  const link = new net.Socket({ fd: 3 });
  const send = (message) => link.write(`${JSON.stringify(message)}\n`);
  Object.defineProperty(globalThis, IMPORT, { value: Object.assign(load, { receive: (value) => (received = value) }) });
  process.execArgv = [];
  // So that all of a cell's output has left before its end is reported.
  for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);
  process.on("SIGINT", () => interrupt());
  process.on("uncaughtException", (error) => process.stderr.write(`Uncaught ${util.inspect(error)}\n`));
  session.connect();
  post("Runtime.enable");

  let isSeeded = false;
  for await (const line of readline.createInterface({ input: link })) {
    const request = JSON.parse(line);
    if (request.reseed && isSeeded) reseed();
    isSeeded = true;
    setVariables(request.lasting_env);
    const former = setVariables(request.env);
    send({ type: "started" });
    try {
      const interrupted = new Promise((_, reject) => (interrupt = () => reject(interruption())));
      const [value] = await Promise.race([interrupted, evaluate(request.code)]);
      if (value !== undefined) send(result(value));
    } catch (thrown) {
      send(failure(thrown));
    }
    await new Promise(setImmediate); // rejections that nothing handles are reported now
    received = undefined;
    post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    post("Runtime.discardConsoleEntries");
    setVariables(former);
    send({ type: "end" });
  }
};
