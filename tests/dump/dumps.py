"""A made-up dump: an embedding, layers 0, 1 and 3 alike, layer 2 different, and a copy that
no stage claims.
"""

from specialized_decode.dump.records import Dump, Edge, Node, Stage

HOSTILE = '=1+1"];</td><img src=x onerror="document.title=1">\\N&amp;\n,é'


def make_up(timed=True, name="model"):
    launches = [(Stage("embedding"), "sd_embed", 2)]
    for layer in range(4):
        mixer = "attention" if layer == 2 else "GDN"
        launches.append(
            (
                Stage(
                    "in projection", (f"{name}.{layer}.q", f"{name}.{layer}.k"), "Skinny(rows=8)", 24_000_000
                ),
                "sd_skinny",
                10 + layer,
            )
        )
        launches.append(
            (Stage(mixer, (f"{name}.{layer}.mixer",), None, 3_000_000), f"void at::{mixer}<float, 2>(int)", 4)
        )
    nodes, now = [], 0
    for index, (_, kernel, us) in enumerate(launches):
        times = {"start_us": max(0, now - 1.5), "end_us": now + us} if timed else {}
        nodes.append(Node("kernel", kernel, (132, 1, 1), (256, 1, 1), (1, 1, 1), 4096, 64, index, **times))
        now += us
    nodes.append(Node("memcpy", **{"start_us": now + 3, "end_us": now + 4} if timed else {}))
    edges = tuple(Edge(i, i + 1, programmatic=i < 8) for i in range(9))
    return Dump(
        name,
        {"gpu": "H100"},
        tuple(nodes),
        edges,
        tuple(stage for stage, *_ in launches),
        {f"{name}.head": "it is not routed"},
        3000,
    )
