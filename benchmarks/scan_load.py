"""Runs an exhaustive `corpuscle scan` against a mock server with fixed latency, kills it halfway, and resumes it.

Reports concurrency utilization, the driver's memory, and the number of repeated calls.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time

import psutil
from aiohttp import web

from benchmarks.scan_recall import generate_dataset
from corpuscle import Corpus
from tests.support.inline import run_ingest
from tests.support.processes import find_free_port


class MockChatServer:
    def __init__(self, latency):
        self.latency = latency
        self.call_count = 0
        self.in_flight = 0
        self.max_in_flight = 0
        self.reply = json.dumps({"choices": [{"message": {"content": '{"verdict": "skip"}'}, "finish_reason": "stop"}]})

    async def list_models(self, request):
        return web.json_response({"data": [{"id": "stand-in", "max_model_len": 32768}]})

    async def complete_chat(self, request):
        await request.read()
        self.call_count = self.call_count + 1
        self.in_flight = self.in_flight + 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        try:
            await asyncio.sleep(self.latency)
        finally:
            self.in_flight -= 1
        return web.Response(text=self.reply, content_type="application/json")


async def monitor_scan(command, server, kill_at):
    """Run the scan and sample (time, requests in flight, driver MB). Kill it after `kill_at` calls, if set."""
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL)
    driver = psutil.Process(process.pid)
    initial_call_count = server.call_count
    samples = []
    while process.returncode is None:
        if server.call_count > initial_call_count and server.in_flight:
            samples.append((time.monotonic(), server.in_flight, driver.memory_info().rss / 1e6))
        if kill_at and server.call_count >= kill_at:
            for scan_process in [driver, *driver.children(recursive=True)]:
                scan_process.kill()
            await process.wait()
        await asyncio.sleep(0.047)
    assert kill_at or process.returncode == 0
    return samples


async def measure_scan(arguments, corpus):
    server = MockChatServer(arguments.latency)
    app = web.Application()
    port = find_free_port()
    app.add_routes([web.get("/v1/models", server.list_models), web.post("/v1/chat/completions", server.complete_chat)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    options = f"--exhaustive --concurrency {arguments.concurrency} --llm-url http://127.0.0.1:{port}/v1".split()
    command = [sys.executable, "-m", "corpuscle", "scan", "anything", "--corpus", corpus, *options]
    for name, kill_at in (("until killed", arguments.documents // 2), ("resumed", None)):
        samples = await monitor_scan(command, server, kill_at)
        utilization = sum(sample[1] for sample in samples) / len(samples) / arguments.concurrency
        memory = " to ".join(f"{samples[index][2]:.0f}" for index in (len(samples) // 10, -len(samples) // 10))
        seconds = samples[-1][0] - samples[0][0]
        print(f"{name}: {seconds:.0f} s, {utilization:.1%} of the allowed requests in flight, driver {memory} MB")
    repeated_count = server.call_count - arguments.documents
    print(
        f"max in flight: {server.max_in_flight}; calls repeated: {repeated_count:,} "
        f"({repeated_count / arguments.documents:.2%})"
    )
    await runner.cleanup()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=100_000)
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--latency", type=float, default=0.5, help="seconds")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        generate_dataset(work_directory, arguments.documents)
        run_ingest(Corpus(f"{work_directory}/corpus"), f"{work_directory}/docs", vectors=False)
        asyncio.run(measure_scan(arguments, f"{work_directory}/corpus"))


if __name__ == "__main__":
    main()
