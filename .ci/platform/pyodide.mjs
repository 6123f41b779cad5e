// usage: node pyodide.mjs (-m MODULE | SCRIPT) [ARGUMENT ...]
// Python sees the working folder. Its temporary files are in memory, as they are in a browser,
// unless DISK_TMPDIR names a folder for them.
import { fileURLToPath } from "node:url";
import { loadPyodide } from "pyodide";

const here = fileURLToPath(new URL(".", import.meta.url));
const disk = process.env.DISK_TMPDIR;
const examples = process.env.PTFMT_EXAMPLES ?? "100";
const pyodide = await loadPyodide({
  packageBaseUrl: `${here}no-packages/`, // Nothing is to be downloaded.
  env: { PTFMT_EXAMPLES: examples, HOME: "/home/pyodide", TMPDIR: disk ? "/disk" : "/tmp" },
});
const mounts = { "/site": `${here}site`, "/cwd": process.cwd(), ...(disk && { "/disk": disk }) };
for (const [inside, outside] of Object.entries(mounts)) {
  pyodide.mountNodeFS(inside, outside);
}
pyodide.globals.set("arguments", pyodide.toPy(process.argv.slice(2)));
process.exitCode = pyodide.runPython(`
import os, runpy, sys, traceback

os.chdir("/cwd")
sys.path[:0] = ["/cwd", "/site"]
sys.dont_write_bytecode = False
status = 0
try:
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
except SystemExit as end:
    status = int(bool(end.code))
except BaseException:
    traceback.print_exc()
    status = 1
sys.stdout.flush()
status
`);
