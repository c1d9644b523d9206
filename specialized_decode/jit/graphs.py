"""Reads back the graph that a stream is capturing."""

import ctypes
from typing import Any

import torch

from ..dump.records import Edge, Node
from .bindings import driver
from .driver import check, check_all


class _EdgeData(ctypes.Structure):
    _fields_ = (("ports", ctypes.c_ubyte * 2), ("type", ctypes.c_ubyte), ("reserved", ctypes.c_ubyte * 5))


def _graph_of(stream: torch.cuda.Stream) -> Any:
    """None unless a capture is under way and unbroken."""
    result, status, _, graph, *_ = driver.cuStreamGetCaptureInfo(stream.cuda_stream)
    active = (
        result == driver.CUresult.CUDA_SUCCESS
        and status == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    )
    return graph if active else None


def node_count(stream: torch.cuda.Stream) -> int | None:
    """Nodes are listed in the order of their launches, so counts taken along the way say who
    launched which.
    """
    graph = _graph_of(stream)
    return None if graph is None else check_all(driver.cuGraphGetNodes(graph), "counting a graph's nodes")[-1]


def read_graph(stream: torch.cuda.Stream) -> tuple[list[Node], list[Edge]]:
    graph, doing = _graph_of(stream), "reading a graph"
    count = node_count(stream)
    handles = check(driver.cuGraphGetNodes(graph, count), doing) if count else []
    index = {int(handle): position for position, handle in enumerate(handles)}
    edges = [Edge(index[source], index[target], early) for source, target, early in _read_edges(graph)]
    return [_read_node(handle) for handle in handles], sorted(
        edges, key=lambda edge: (edge.target, edge.source)
    )


def _read_edges(graph: Any) -> list[tuple[int, int, bool]]:
    """Each edge's two nodes, and whether it is programmatic.

    This calls the driver itself. cuda-bindings 12 and 13 name the function differently, and the releases that
    torch pins give edge data that has already been freed.
    """
    get_edges, count = ctypes.CDLL("libcuda.so.1").cuGraphGetEdges_v2, ctypes.c_size_t()

    def ask(*arrays: Any) -> None:
        status = get_edges(ctypes.c_void_p(int(graph)), *arrays, ctypes.byref(count))
        check((driver.CUresult(status),), "reading a graph's edges")

    ask(None, None, None)
    if not count.value:
        return []
    sources, targets, data = (
        (kind * count.value)() for kind in (ctypes.c_void_p, ctypes.c_void_p, _EdgeData)
    )
    ask(sources, targets, data)
    programmatic = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
    return [(a, b, edge.type == programmatic) for a, b, edge in zip(sources, targets, data, strict=True)]


def _read_node(handle: Any) -> Node:
    doing = "reading a graph's node"
    kind = check(driver.cuGraphNodeGetType(handle), doing).name.removeprefix("CU_GRAPH_NODE_TYPE_").lower()
    if kind != "kernel":
        return Node(kind)
    params = check(driver.cuGraphKernelNodeGetParams(handle), doing)
    function = params.func if int(params.func) else check(driver.cuKernelGetFunction(params.kern), doing)
    attributes, wanted = (
        driver.CUfunction_attribute,
        driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
    )
    result, value = driver.cuGraphKernelNodeGetAttribute(handle, wanted)
    size = value.clusterDim if result == driver.CUresult.CUDA_SUCCESS else None
    static_bytes = check(
        driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), doing
    )
    return Node(
        kind,
        kernel=torch._C._demangle(name)
        if (name := check(driver.cuFuncGetName(function), doing).decode()).startswith("_Z")
        else name,
        grid=(params.gridDimX, params.gridDimY, params.gridDimZ),
        block=(params.blockDimX, params.blockDimY, params.blockDimZ),
        cluster=(size.x, size.y, size.z) if size is not None and size.x else (1, 1, 1),
        shared_bytes=params.sharedMemBytes + static_bytes,
        registers=check(driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_NUM_REGS, function), doing),
    )
