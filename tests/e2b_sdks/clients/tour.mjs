// Prints what it sees.
import { Sandbox as Interpreter } from "@e2b/code-interpreter";
import { Sandbox, TimeoutError, Volume } from "e2b";

const say = (value) => console.log(String(value));

const sandbox = await Sandbox.create({ envs: { WORD: "ran" } });
say((await sandbox.commands.run("printf $WORD")).stdout);
say(await sandbox.commands.run("exit 3").catch((error) => error.exitCode));
const late = await sandbox.commands.run("sleep 600", { timeoutMs: 1000 }).catch((error) => error);
say(late instanceof TimeoutError ? "timed out" : late);
const { promise: event, resolve } = Promise.withResolvers();
const watch = await sandbox.files.watchDir("/home/user", resolve);
await sandbox.files.write([{ path: "note", data: "text" }, { path: "d/other", data: "" }]);
say(await (await fetch(await sandbox.downloadUrl("note"))).text());
say((await event).name);
await watch.stop();
await sandbox.pause();
say((await Sandbox.list().nextItems())[0].state);
await sandbox.connect();
say((await sandbox.files.read("note")) + (await sandbox.files.read("d/other")));
await sandbox.kill();
say((await sandbox.isRunning()) ? "running" : "gone");

const interpreter = await Interpreter.create("base", { network: { allowPublicTraffic: false } });
say((await interpreter.runCode("x = 41; x + 1")).text);
say((await interpreter.runCode("x", { context: await interpreter.createCodeContext() })).error.name);
say((await interpreter.runCode("printf shell", { language: "bash" })).logs.stdout);

const volume = await Volume.create("from-node");
await volume.writeFile("/note", "stored");
say(await volume.readFile("/note"));
await Volume.destroy(volume.volumeId);
