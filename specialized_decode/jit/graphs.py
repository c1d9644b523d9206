"""Reads back the graph that a stream is capturing."""

from typing import Any

import torch
from cuda.bindings import driver

from ..dump.records import Edge, Node
from .driver import check, check_all


def _graph_of(stream: torch.cuda.Stream) -> Any:
    """None unless a capture is under way and unbroken."""
    result, status, _, graph, *_ = driver.cuStreamGetCaptureInfo(stream.cuda_stream)
    active = result == driver.CUresult.CUDA_SUCCESS and status == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    return graph if active else None


def node_count(stream: torch.cuda.Stream) -> int | None:
    """Nodes are listed in the order of their launches, so counts taken along the way say who launched which."""
    graph = _graph_of(stream)
    return None if graph is None else check_all(driver.cuGraphGetNodes(graph), "counting a graph's nodes")[-1]


def read_graph(stream: torch.cuda.Stream) -> tuple[list[Node], list[Edge]]:
    graph, doing = _graph_of(stream), "reading a graph"
    count = node_count(stream)
    handles = check(driver.cuGraphGetNodes(graph, count), doing) if count else []
    index = {int(handle): position for position, handle in enumerate(handles)}
    edges = []
    if count := check_all(driver.cuGraphGetEdges(graph), doing)[-1]:
        sources, targets, data, _ = check_all(driver.cuGraphGetEdges(graph, count), doing)
        programmatic = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        edges = [
            Edge(index[int(a)], index[int(b)], edge.type == programmatic)
            for a, b, edge in zip(sources, targets, data, strict=True)
        ]
    return [_read_node(handle) for handle in handles], sorted(edges, key=lambda edge: (edge.target, edge.source))


def _read_node(handle: Any) -> Node:
    doing = "reading a graph's node"
    kind = check(driver.cuGraphNodeGetType(handle), doing).name.removeprefix("CU_GRAPH_NODE_TYPE_").lower()
    if kind != "kernel":
        return Node(kind)
    params = check(driver.cuGraphKernelNodeGetParams(handle), doing)
    function = params.func if int(params.func) else check(driver.cuKernelGetFunction(params.kern), doing)
    attributes, wanted = driver.CUfunction_attribute, driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    result, value = driver.cuGraphKernelNodeGetAttribute(handle, wanted)
    size = value.clusterDim if result == driver.CUresult.CUDA_SUCCESS else None
    static_bytes = check(driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), doing)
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
