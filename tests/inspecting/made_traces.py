"""Traces of a simulated host and GPU, whose bottleneck is known. Times are microseconds."""

import json


class Run:
    def __init__(self, origin=7_000_000_000_000.125):
        self.now = self.free = origin
        self.events = []

    def add(self, cat, name, start, length, **more):
        event = {"ph": "X", "cat": cat, "name": name, "pid": 1, "tid": 1, "ts": start}
        self.events.append(event | {"dur": length} | more)

    def host(self, cat, name, length, **more):
        self.add(cat, name, self.now, length, **more)
        self.now += length

    def launch(self, length, cost=10, name="gemm", cat="kernel", device=0):
        link = {"correlation": len(self.events)}
        self.add("cpu_op", "aten::mm", self.now, cost)
        self.host("cuda_runtime", "cudaLaunchKernel", cost, args=link)
        start = max(self.now, self.free)
        self.add(cat, name, start, length, pid=device, tid=7, args=link | {"device": device})
        self.free = start + length

    def sync(self):
        self.host("cuda_runtime", "cudaStreamSynchronize", max(self.free - self.now, 0))

    def load(self, length, **more):
        name = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
        self.host("user_annotation", name, length, **more)

    def steps(self, step, count=4):
        for number in range(count):
            start = self.now
            step(self)
            self.add("user_annotation", f"ProfilerStep#{number}", start, self.now - start)
        return self

    def text(self):
        return json.dumps({"schemaVersion": 1, "traceEvents": self.events}, indent=1)


def launches(run, count, length, **more):
    for _ in range(count):
        run.launch(length, **more)


def compute(run):
    launches(run, 10, 1000)


def overhead(run):
    launches(run, 50, 2, cost=20)


def data(run):
    run.load(30_000)
    compute(run)


def sync(run):
    """The host and the GPU have equal work, and would overlap but for the wait."""
    launches(run, 50, 2, cost=20)
    run.launch(1500)
    run.sync()


def communication(run):
    launches(run, 5, 200)
    run.launch(3000, name="ncclDevKernel_AllReduce_Sum_f32_RING_LL")


def unclear(run):
    run.now += 50_000  # code that the profiler does not see
    compute(run)
