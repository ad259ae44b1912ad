"""Guesses at a model's inputs, from the names that its `forward` takes and its configuration."""

import inspect
import itertools

import torch

BATCH, TOKENS, DECODER_TOKENS, PADDING = 2, 13, 9, 3


def guesses(model):
    """Inputs to try, richest first. Each has two rows and no padding."""
    torch.manual_seed(0)
    takes = inspect.signature(model.forward).parameters
    config = model.config
    media = [*_images(config, takes), *_sounds(config, takes), *_series(config, takes)]
    texts = list(_texts(config, takes))
    mixed = (
        both
        for medium, text in itertools.product(media, texts[:1])
        for both in _with_placeholders(model, text, medium, takes)
    )
    for inputs in itertools.chain(mixed, texts, media, _states(config, takes)):
        if "decoder_input_ids" in takes:
            yield inputs | {"decoder_input_ids": _tokens(DECODER_TOKENS)}
        yield inputs


def _field(config, names, default=None):
    """The first of `names` that the configuration has, or one of its parts."""
    for name in names.split():
        value = vars(config).get(config.attribute_map.get(name, name))
        if value is not None:
            return value
    for part in vars(config).values():
        if hasattr(part, "attribute_map") and (value := _field(part, names)) is not None:
            return value
    return default


def _tokens(*shape):
    return torch.randint(4, 20, (BATCH, *shape))


def _texts(config, takes):
    if "input_ids" not in takes:
        return
    text = {"input_ids": _tokens(TOKENS)}
    yield text
    if "bbox" in takes:
        yield text | {"bbox": _tokens(TOKENS, 4).sort().values}
    if "visual_feats" in takes:
        regions = torch.randn(BATCH, 5, config.visual_feat_dim)
        yield text | {"visual_feats": regions, "visual_pos": torch.rand(BATCH, 5, 4)}
    if codebooks := _field(config, "num_codebooks num_channels"):
        yield {"input_ids": _tokens(TOKENS, codebooks)}
        yield {"input_ids": _tokens(codebooks, TOKENS).flatten(0, 1)}


def _last(size):
    return size[-1] if isinstance(size, list | tuple) else size


def _images(config, takes):
    name = next((n for n in ("pixel_values", "pixel_values_videos") if n in takes), None)
    grid = next((n for n in ("image_grid_thw", "grid_thw") if n in takes), None)
    if name is None and grid is None:
        return
    vision = getattr(config, "vision_config", None) or config
    channels = _field(vision, "num_channels", 3)
    patch = _last(_field(vision, "patch_size", 16))
    if grid:
        area, patches = 3 * patch * patch, BATCH * 16
        frames = _field(vision, "temporal_patch_size", 1)
        for shape in ([frames * area], [area], [2 * area], [3, patch, patch]):
            pixels = torch.randn(patches, *shape)
            merged = _only(takes, {"merge_sizes": torch.tensor([2] * BATCH)})
            yield {
                name or "hidden_states": pixels,
                grid: torch.tensor([[1, 4, 4]] * BATCH),
            } | merged
        return
    size = _field(vision, "image_size", 64)
    sizes = [size if isinstance(size, list | tuple) else (size, size), (224, 224)]
    for height, width in (size[-2:] for size in sizes if len(size) > 1):
        pixels = torch.randn(BATCH, channels, height, width)
        if "image_sizes" in takes:
            image_sizes = {"image_sizes": torch.tensor([[height, width]] * BATCH)}
            yield {name: pixels} | image_sizes
        if "aspect_ratio_ids" in takes:
            tiles = pixels[:, None, None].repeat(1, 1, 4, 1, 1, 1)
            ids, mask = torch.ones(BATCH, 1).long(), torch.ones(BATCH, 1, 4).long()
            yield {name: tiles, "aspect_ratio_ids": ids, "aspect_ratio_mask": mask}
        yield {name: pixels}
        for frames in {1, _field(vision, "num_frames", 2)}:
            yield {name: torch.randn(BATCH, frames, channels, height, width)}
    yield {name: torch.randn(BATCH, (_last(size) // patch) ** 2, channels * patch * patch)}
    patches = {name: torch.randn(BATCH, 16, channels * patch * patch)}
    if "spatial_shapes" in takes:
        mask = {"pixel_attention_mask": torch.ones(BATCH, 16, dtype=torch.long)}
        yield patches | mask | {"spatial_shapes": torch.tensor([[4, 4]] * BATCH)}
    for positions in {"pixel_position_ids", "image_position_ids"} & takes.keys():
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(BATCH, -1, -1)
        yield {name: torch.randn(BATCH, 36, channels * patch * patch), positions: places}


def _sounds(config, takes):
    bins = _field(config, "num_mel_bins feature_projection_input_dim input_feat_per_channel", 80)
    if "input_values" in takes:
        yield {"input_values": torch.randn(BATCH, 6400)}
        yield {"input_values": torch.randn(BATCH, 1, 15360)}
        yield {"input_values": torch.randn(BATCH, _field(config, "max_length", 64), bins)}
    if "input_features" in takes:
        frames = 2 * _field(config, "max_source_positions", 48)
        for shape in (
            [96, bins],
            [bins, frames],
            [bins, 200],
            [96, 160],
            [96, 320],
            [1, 256, bins],
        ):
            features = {"input_features": torch.randn(BATCH, *shape)}
            yield features
            for length in shape if "input_features_mask" in takes else ():
                yield features | {"input_features_mask": torch.ones(BATCH, length).long()}


def _series(config, takes):
    if "past_values" not in takes:
        return
    steps = _field(config, "context_length", 32)
    yield {"past_values": torch.randn(BATCH, steps, _field(config, "num_input_channels", 1))}
    frequency = {"past_values_padding": torch.zeros(BATCH, 256), "freq": _tokens(1) % 2}
    yield {"past_values": torch.randn(BATCH, 256)} | _only(takes, frequency)
    if "past_time_features" in takes:
        past = steps + max(config.lags_sequence)
        yield {
            "past_values": torch.randn(BATCH, past),
            "past_time_features": torch.randn(BATCH, past, 0),
            "past_observed_mask": torch.ones(BATCH, past),
            "future_values": torch.randn(BATCH, config.prediction_length),
            "future_time_features": torch.randn(BATCH, config.prediction_length, 0),
        }


def _states(config, takes):
    states = torch.randn(BATCH, TOKENS, _last(_field(config, "hidden_size", 64)))
    for name in ("inputs_embeds", "hidden_states", "query_embeds", "inputs"):
        if name in takes:
            yield {name: states}
            if "encoder_hidden_states" in takes:
                width = _field(config, "encoder_hidden_size", states.shape[-1])
                yield {name: states, "encoder_hidden_states": torch.randn(BATCH, 7, width)}


def _only(takes, inputs):
    return {name: value for name, value in inputs.items() if name in takes}


def _with_placeholders(model, text, medium, takes):
    """A multimodal model wants a placeholder token for each feature of its image."""
    token = _field(model.config, "image_token_id image_token_index")
    count = token and "pixel_values" in medium and _image_features(model, medium)
    if count:
        before, after = text["input_ids"].split([4, TOKENS - 4], 1)
        tokens = torch.cat([before, torch.full((BATCH, count), token), after], 1)
        kinds = dict.fromkeys(("mm_token_type_ids", "token_type_ids"), (tokens == token).long())
        yield medium | {"input_ids": tokens} | _only(takes, kinds)
    elif not token:
        yield medium | text


def _image_features(model, medium):
    try:
        features = model.get_image_features(**medium, return_dict=True).pooler_output
        return sum(part.shape[:-1].numel() for part in features) // BATCH
    except Exception:
        return 0


def padded(model, inputs, side):
    """`inputs` with the end of the second row masked, and the masks, in each way to try."""
    takes = inspect.signature(model.forward).parameters
    main = next(
        (inputs[name] for name in ("input_ids", "inputs_embeds") if name in inputs),
        next(iter(inputs.values())),
    )
    lengths = dict.fromkeys(main.shape[1:2] + main.shape[-1:])
    for length in lengths if "attention_mask" in takes and main.dim() < 4 else ():
        masks = {"attention_mask": _mask(length, side)}
        if "decoder_input_ids" in inputs and "decoder_attention_mask" in takes:
            masks["decoder_attention_mask"] = _mask(DECODER_TOKENS, "right")
        yield inputs | masks
    if "input_features_mask" in inputs and side == "right":
        yield inputs | {"input_features_mask": _mask(inputs["input_features_mask"].shape[1], side)}
    if "pixel_mask" in takes and "pixel_values" in inputs and side == "right":
        height, width = inputs["pixel_values"].shape[-2:]
        yield inputs | {"pixel_mask": _mask(width, side, width // 2)[:, None].repeat(1, height, 1)}


def _mask(length, side, padding=None):
    mask = torch.ones(BATCH, length, dtype=torch.long)
    mask[1, : padding or (PADDING if length < 64 else length // 4)] = 0
    return mask if side == "left" else mask.flip(1)
