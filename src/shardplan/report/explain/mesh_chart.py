"""Draws, for each mesh axis, the devices that rank 0 communicates with along it."""

import math

from shardplan.plan.model import Plan
from shardplan.report.explain.markup import Markup, tag
from shardplan.report.layouts import axis_words
from shardplan.report.text import counted

MOST_NODES = 32
MOST_DEVICES_PER_NODE = 16
CELL, PITCH, PADDING, NODE_GAP = 10, 12, 3, 4


def mesh_chart(plan: Plan) -> Markup:
    cluster = plan.config.cluster
    note = "Each box is a node. The coloured devices are rank 0's group along that axis."
    if cluster.nodes > MOST_NODES or cluster.devices_per_node > MOST_DEVICES_PER_NODE:
        note += " Only the first nodes and devices are drawn."
    axes = [_axis(plan, axis) for axis in range(len(plan.mesh.shape))]
    return tag("div", tag("div", *axes, class_="axes"), tag("p", note, class_="note"), id="mesh")


def _axis(plan: Plan, axis: int) -> Markup:
    cluster, shape = plan.config.cluster, plan.mesh.shape
    stride = math.prod(shape[axis + 1 :])
    group = range(0, stride * shape[axis], stride)
    nodes = min(cluster.nodes, MOST_NODES)
    devices = min(cluster.devices_per_node, MOST_DEVICES_PER_NODE)
    box_width, box_height = CELL + 2 * PADDING, (devices - 1) * PITCH + CELL + 2 * PADDING
    shapes = []
    for node in range(nodes):
        x = 1 + node * (box_width + NODE_GAP)
        shapes.append(
            tag("rect", x=x, y=1, width=box_width, height=box_height, rx=3, class_="node")
        )
        for device in range(devices):
            rank = node * cluster.devices_per_node + device
            shapes.append(
                tag(
                    "rect",
                    tag("title", f"rank {rank}"),
                    x=x + PADDING,
                    y=1 + PADDING + device * PITCH,
                    width=CELL,
                    height=CELL,
                    class_="member" if rank in group else "idle",
                )
            )
    caption = f"Axis {axis}: {counted(shape[axis], 'device')}, {axis_words(plan, axis)}"
    width, height = nodes * (box_width + NODE_GAP), box_height + 2
    drawing = tag("svg", *shapes, width=width, viewBox=f"0 0 {width} {height}", aria_label=caption)
    return tag("figure", tag("figcaption", caption), drawing)
