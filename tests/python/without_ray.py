"""The package on `localhost` nodes whose commands start no Ray."""

import inspect
import os
import pickle
import re
import signal
import subprocess
import sys
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from threading import Barrier

import raylift
from raylift import sdk

CHECKOUT = Path(raylift.__file__).parents[2]
# Tests that a shell has started with `&` ignore it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def config(name, **more):
    start = ["setsid sleep 600 &"]
    return {
        "cluster_name": name,
        "provider": {"type": "localhost"},
        "min_workers": 1,
        "raylift": {"wait_for_ray": False, "autoscaler": "off"},
        "head_start_ray_commands": start,
        "worker_start_ray_commands": start,
        **more,
    }


def known():
    return [cluster.name for cluster in raylift.list_clusters()]


def python(code, **options):
    return subprocess.Popen([sys.executable, "-c", code], text=True, **options)


class Package(unittest.TestCase):
    def test_using_it_imports_no_ray(self):
        code = (
            "import raylift, raylift.sdk, sys; raylift.list_clusters(); exit('ray' in sys.modules)"
        )
        self.assertEqual(python(code).wait(), 0)
        names = [name for name in dir(raylift) if name != "runs"]
        self.assertEqual([getattr(raylift, name).__name__ for name in names], names)
        self.assertIsInstance(raylift.runs, raylift.Runs)

    def test_the_sdk_has_the_signatures_of_ray_s(self):
        from ray.autoscaler import sdk as theirs
        from ray.autoscaler._private.event_system import CreateClusterEvent

        def shape(function):
            parameters = inspect.signature(function).parameters.values()
            return [(each.name, each.kind, each.default) for each in parameters]

        self.assertGreaterEqual(len(theirs.__all__), 12)
        for name in theirs.__all__:
            self.assertEqual(shape(getattr(sdk, name)), shape(getattr(theirs, name)), name)
        self.assertEqual([*sdk.CreateClusterEvent.__members__], [*CreateClusterEvent.__members__])
        location = "get_docker_host_mount_location"
        self.assertEqual(getattr(sdk, location)("c"), getattr(theirs, location)("c"))

    def test_each_kind_of_error_has_its_exception(self):
        source = (CHECKOUT / "host/core/src/api/error.rs").read_text()
        variants = re.findall(
            r"^    (\w+),$", source.split("enum ErrorKind")[1].split("}")[0], re.M
        )
        kinds = {re.sub("(?<=.)([A-Z])", r"_\1", variant).lower() for variant in variants}
        self.assertEqual(kinds - set(raylift._errors._BY_KIND), {"other"})

        with self.assertRaisesRegex(raylift.UsageError, "neither a file nor") as caught:
            raylift.Cluster("nowhere.yaml").status()
        self.assertIn("raylift init", caught.exception.hint)
        self.assertEqual(str(pickle.loads(pickle.dumps(caught.exception))), str(caught.exception))
        with redirect_stderr(StringIO()) as shown, self.assertRaises(ValueError) as caught:
            raylift.Cluster(config("c", max_workers=-1, setup_comands=[])).plan()
        self.assertEqual((caught.exception.kind, shown.getvalue()), ("invalid_config", ""))
        self.assertIn("max_workers: `max_workers` must be at least 0", str(caught.exception))
        self.assertIn("did you mean `setup_commands`?", str(caught.exception))
        with self.assertRaisesRegex(raylift.NotFoundError, "is not running"):
            raylift.Cluster(config("c")).exec("true")
        with self.assertRaisesRegex(raylift.InvalidConfigError, "`metadata.a` .* type set"):
            raylift.Cluster(config("c", metadata={"a": {1}}))

    def test_a_dict_arrives_as_it_is(self):
        texts = ["no", "1:30", "~", "é😀\u2028\x85\x7f\ufeff", "a\n\t\"'\\ #: ", "k" * 2000, ""]
        odd = {text: text for text in texts} | {"n": [1e-05, 1e22, -2.5, 2**53, None, True, {}]}
        self.assertEqual(sdk.fillout_defaults(config("c", metadata=odd))["metadata"], odd)

    def test_a_filled_config_means_the_same_and_keeps_its_credentials(self):
        commands = {"setup_commands": ["echo $${env:A}"], "head_setup_commands": ["true"]}
        filled = sdk.fillout_defaults(config("c", **commands))
        self.assertEqual(sdk.fillout_defaults(filled), filled)
        self.assertEqual({key: filled[key] for key in commands}, commands)
        self.assertEqual(filled["available_node_types"]["worker"]["min_workers"], 1)
        provider = {"type": "kubernetes", "image": "i", "server": "https://k.test", "token": "t0p"}
        self.assertEqual(sdk.fillout_defaults({"provider": provider})["provider"], provider)
        for managed in (provider, {"type": "anyscale"}):
            filled = sdk.fillout_defaults({"provider": managed})
            self.assertEqual(sdk.fillout_defaults(filled), filled)
        self.assertNotIn("cluster_name", filled)
        with self.assertRaisesRegex(raylift.InvalidConfigError, "only stands for a credential"):
            sdk.fillout_defaults({"provider": provider | {"token": "${credential:kube}"}})

    def test_a_url_s_secrets_are_not_shown(self):
        cluster = raylift.Cluster("https://me:hunter2@a.test/c.yaml?token=abc")
        self.assertEqual(repr(cluster), "Cluster('https://a.test/c.yaml')")


class Clusters(unittest.TestCase):
    def tearDown(self):
        self.assertEqual(known(), [])

    def test_a_block_removes_only_a_cluster_that_it_made(self):
        events = []
        cluster = raylift.Cluster(config("<b>$c$"), on_event=events.append)
        self.assertEqual(
            [(line.action, line.count) for line in cluster.plan()], [("create", 1)] * 2
        )
        with redirect_stderr(StringIO()) as shown, self.assertRaises(KeyError), cluster:
            with raylift.Cluster("<b>$c$") as again:
                self.assertEqual(again.plan(), [])
            status = cluster.wait_ready(timeout=30, dashboard=False)
            self.assertEqual([node.name for node in status.nodes], ["head", "worker-1"])
            self.assertRegex(str(cluster.details()), r"worker +1 +1 +1")
            raise KeyError
        self.assertIn("head: start command 1 of 1", shown.getvalue())
        self.assertIn("removed", [event.get("phase") for event in events])
        self.assertRegex(status._repr_html_(), r"&#60;b&#62;<span>\$</span>c.*>worker-1</td>")
        self.assertEqual(cluster.status().state, "absent")

    def test_of_two_blocks_at_once_only_one_has_made_it(self):
        both, made = Barrier(2), []

        def block():
            with raylift.Cluster(config("c", setup_commands=["sleep 1"])) as cluster:
                made.extend(cluster._blocks)
                both.wait(60)

        with ThreadPoolExecutor() as pool:
            [future.result() for future in [pool.submit(block), pool.submit(block)]]
        self.assertEqual(sorted(map(bool, made)), [False, True])

    def test_nothing_in_a_block_keeps_its_cluster(self):
        def fussy(event):
            if event.get("phase") in ("ready", "removing") or event["event"] == "plan" and known():
                raise KeyError

        with self.assertRaises(KeyError), raylift.Cluster(config("c"), on_event=fussy):
            self.fail()
        self.assertEqual(known(), [])
        Path("gone.yaml").write_text(raylift._source.to_yaml(config("c")))
        with raylift.Cluster("gone.yaml") as cluster:
            with cluster:
                Path("gone.yaml").unlink()
            self.assertEqual(known(), [cluster.name])

    def test_the_binary_ends_with_a_python_that_is_killed(self):
        with raylift.Cluster(config("c")) as cluster:
            command = "printf 'begun\\r'; sleep 600"
            code = f"import raylift; raylift.Cluster('c').exec({command!r})"
            with python(code, stdout=subprocess.PIPE) as child:
                self.assertEqual(child.stdout.buffer.read(6), b"begun\r")
                binary = Path(f"/proc/{child.pid}/task/{child.pid}/children").read_text().strip()
                child.kill()
            for _ in range(3000):
                time.sleep(0.02 * Path(f"/proc/{binary}").exists())
            self.assertFalse(Path(f"/proc/{binary}").exists())
            self.assertRaises(raylift.TimedOutError, cluster.exec, "sleep 600", timeout=1)

    def test_a_block_that_cannot_begin_leaves_nothing(self):
        cluster = raylift.Cluster(config("c", setup_commands=["echo broken; exit 3"]))
        with self.assertRaisesRegex(raylift.NodeFailedError, "broken"), cluster:
            self.fail()
        self.assertEqual(cluster.status().nodes, [])

    def test_commands_and_copies(self):
        Path("c.yaml").write_text(raylift._source.to_yaml(config("c")))
        with raylift.Cluster(Path("c.yaml"), name="other") as cluster:
            with redirect_stdout(StringIO()) as shown:
                done = cluster.exec(["printf", "%s|", "a b", "$HOME", "-n"])
            self.assertEqual([done.stdout, shown.getvalue()], ["a b|$HOME|-n|"] * 2)
            with self.assertRaisesRegex(
                raylift.CommandError, "status 7 on `head`\n  why"
            ) as caught:
                cluster.exec("echo why >&2; exit 7", quiet=True)
            self.assertEqual(caught.exception.completed.stderr, "why\n")
            self.assertEqual(cluster.exec("exit 2", check=False).status, 2)
            self.assertEqual(len(cluster.exec("seq 200000", quiet=True).stdout.split()), 200000)

            Path("-a b").write_text("sent")
            cluster.rsync("-a b", "~/got", all_nodes=True)
            self.assertEqual(cluster.exec("cat got", all_nodes=True).stdout, "sentsent")
            cluster.rsync("~/got", Path("back"), down=True, node="worker-1")
            self.assertEqual(Path("back").read_text(), "sent")
            self.assertEqual(cluster.down(workers_only=True)[0].nodes, ["worker-1"])

    def test_ctrl_c_ends_the_binary_and_says_what_is_left(self):
        slow = config("c", setup_commands=[f"touch {Path('begun').resolve()}; sleep 600"])
        for code, left in [("with {}: pass", []), ("{}.up()", ["c"])]:
            Path("begun").unlink(missing_ok=True)
            code = "import raylift\n" + code.format(f"raylift.Cluster({slow})")
            child = python(code, stderr=subprocess.PIPE)
            while not Path("begun").exists():
                self.assertIsNone(child.poll())
                time.sleep(0.02)
            binary = Path(f"/proc/{child.pid}/task/{child.pid}/children").read_text().strip()
            child.send_signal(signal.SIGINT)
            self.assertRegex(child.communicate()[1], "(?s)left running: .*head.*KeyboardInterrupt")
            self.assertEqual((Path(f"/proc/{binary}").exists(), known()), (False, left))
        raylift.Cluster("c").down()

    def test_a_terminal_gets_the_live_view(self):
        code = f"import raylift\nwith raylift.Cluster({config('c')}): pass"
        Path("live.py").write_text(code)
        command = ["script", "-qec", f"stty rows 40 cols 99; {sys.executable} live.py", "/dev/null"]
        shown = subprocess.check_output(command, env=os.environ | {"TERM": "xterm"}, text=True)
        self.assertRegex(shown, "✓.*worker-1")


unittest.main()
