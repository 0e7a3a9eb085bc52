"""The model's documented formulas, with nothing fused or folded."""

import torch

from schur_kernels import gather, linmaps


def unfused(model, batch):
    config, width = model.config, model.config.width
    endpoints, members, inner = (
        batch.vertex_to_edge,
        batch.vertex_to_instance,
        batch.edge_to_instance,
    )

    def maps(x):
        return linmaps(x, batch.buckets)

    def mean(x, row_map):
        return gather(x, row_map) / gather(torch.ones_like(x), row_map).clamp(min=1)

    aggregate = mean if config.average_instances else gather

    def update_instances(update, c, u):
        through = {1: members, 2: inner}.get(config.instance_overlap)
        r = [gather(aggregate(maps(c), through.T), through)] if through else []
        if config.schur_at == "mlp":
            x = _combine_inputs(update, c, *r, maps(u))
            for conv, norm in zip(update.convs, update.norms, strict=True):
                x = norm(conv(x, batch)).relu()
            return x
        if update.schur is None:
            return _apply_mlp(update.mlp, c, *r, maps(u))
        inputs = {"messages": u, "state": c, "linmaps": maps(u), "both": torch.cat([c, u], 1)}
        source, update.schur.source = update.schur.source, "instance"
        mapped = update.schur(inputs[config.schur_at], batch)
        update.schur.source = source
        if config.folded:
            return _apply_mlp(
                update.mlp, c, *r, maps(u)[:, : update.unfolded_linmaps * width], add=mapped
            )
        return _apply_mlp(update.mlp, c, *r, mapped, maps(u))

    v = model.vertex_embedding.weight[batch.graphs.x[:, 0]]
    e = 2 * model.edge_embedding.weight[batch.graphs.edge_attr[:, 0]]
    c = _apply_mlp(model.instance_embedding, maps(gather(v, members)))
    if lift := model.pair_embedding:
        p = _apply_mlp(lift.mlp, lift.up(c, batch))
    for block in model.blocks:
        u = gather(e, inner) if config.overlap == 2 else gather(gather(e, endpoints.T), members)
        c1 = update_instances(block.instance_update, c, u)
        if pairs := block.pair_update:
            p1 = _apply_mlp(pairs.pair_mlp, p, pairs.across(p, batch), pairs.up(c1, batch))
            p, c1 = p + p1, c1 + _apply_mlp(pairs.instance_mlp, pairs.down(p1, batch))
        if config.overlap == 2:
            instance_messages = aggregate(maps(c1), inner.T)
        else:
            instance_messages = gather(aggregate(maps(c1), members.T), endpoints)
        e2 = _apply_mlp(block.edge_from_instances, e, instance_messages)
        if is_chain := config.wiring == "chain":
            e = e + e2
        e1 = _apply_mlp(block.edge_from_vertices, e, gather(v, endpoints))
        v1 = _apply_mlp(block.vertex_update, v, gather(e1, endpoints.T))
        v, e, c = v + v1, e + (e1 if is_chain else _apply_mlp(block.edge_update, e1, e2)), c + c1
    on_vertices = torch.cat([v, gather(e, endpoints.T), aggregate(c, members.T)], 1)
    if config.readout == "additive":
        contributions, graphs = _apply_mlp(model.vertex_share, on_vertices), batch.vertex_to_graph
        pooled = torch.cat(
            [gather(contributions, graphs) * config.readout_scale, mean(contributions, graphs)], 1
        )
        return model.output(torch.cat([_apply_mlp(model.head, pooled), pooled], 1))
    if config.readout == "mean":
        pooled = mean(on_vertices, batch.vertex_to_graph)
    else:
        pooled = gather(on_vertices, batch.vertex_to_graph) * config.readout_scale
    return model.output(_apply_mlp(model.head, pooled))


def _combine_inputs(module, state, *messages):
    if module.combine is None:
        return torch.cat([state, *messages], 1)
    x = torch.cat(messages, 1)
    before = x.shape[1] - state.shape[1]
    return x + torch.nn.functional.pad((1 + module.combine.eps) * state, (before, 0))


def _apply_mlp(module, *parts, add=0):
    x = _combine_inputs(module, *parts)
    for index, linear in enumerate(module.linears):
        x, add = linear(x) + add, 0
        x = (module.norms[index](x) if module.norms else x).relu()
    return x


def run_training_step(forward, model, batch):
    """Returns the loss, each parameter's gradient, and the BatchNorms' statistics."""
    loss = (forward(model, batch) - 1).square().mean()
    statistics = [buffer for name, buffer in model.named_buffers() if ".norms." in name]
    return loss, *torch.autograd.grad(loss, list(model.parameters())), *statistics
