"""What kvdecode calls the arguments of transformers, vLLM and onnxruntime-genai."""

import difflib
from collections.abc import Collection, Iterable

from kvdecode.errors import RequestError

_RENAMED = {
    "max_tokens": "max_new_tokens max_completion_tokens max_output_tokens n_predict num_predict",
    "min_tokens": "min_new_tokens",
    "seed": "random_seed",
    "stop": "stop_strings stop_sequences",
    "stop_token_ids": "eos_token_id",
    "bad_words": "bad_words_ids",
    "logit_bias": "sequence_bias suppress_tokens",
    "logits_processor": "logits_processors prefix_allowed_tokens_fn",
    "logprobs": "output_scores top_logprobs",
    "repetition_penalty": "repeat_penalty",
    "json_schema": "guided_json guided_decoding structured_outputs response_format",
    "regex": "guided_regex",
    "choices": "guided_choice",
    "grammar": "guided_grammar",
    "max_reasoning_tokens": "thinking_token_budget",
    "template_args": "chat_template_kwargs",
    "params": "sampling_params generation_config",
    "adapter": "lora_request",
    "adapters": "enable_lora lora_modules",
    "precision": "dtype torch_dtype quantization quantization_config load_in_4bit load_in_8bit",
    "max_length": "max_model_len max_seq_len n_ctx ctx_size",
    "max_batch": "max_num_seqs batch_size",
    "kv_memory": "gpu_memory_utilization kv_cache_memory_bytes",
    "kv_dtype": "kv_cache_dtype",
    "device": "device_map execution_provider provider n_gpu_layers",
    "threads": "n_threads num_threads",
    "prefix_cache": "enable_prefix_caching",
    "speculate": "speculative_config assistant_model prompt_lookup_num_tokens",
    "variant": "gguf_file",
}
_OTHERWISE = {
    "Set temperature: 0 is greedy, and any more samples.": "do_sample",
    "Call llm.generate_many(prompt, n).": "n num_return_sequences best_of",
    "Call llm.beam_search(prompt, width), which takes length_penalty.": (
        "num_beams beam_width use_beam_search length_penalty early_stopping"
    ),
    "Use max_tokens, which counts only new tokens.": "max_length",
    "Use min_tokens, which counts only new tokens.": "min_length",
    "Call llm.stream(prompt).": "streamer stream",
    "Leave it out: kvdecode never runs a model's own code.": "trust_remote_code",
    "Leave it out: a model runs on one device. Ray runs a copy on each.": "tensor_parallel_size",
    "Leave it out: kvdecode needs no such setting.": (
        "pad_token_id attention_mask use_cache use_tqdm enforce_eager attn_implementation "
        "return_dict_in_generate add_generation_prompt past_present_share_buffer low_cpu_mem_usage"
    ),
}
_OF_THE_CALL = ("params", "template_args")

OUR_NAMES = {other: ours for ours, others in _RENAMED.items() for other in others.split()}
_ADVICE = {other: advice for advice, others in _OTHERWISE.items() for other in others.split()}


def advice(name: str) -> str | None:
    return f"Use {OUR_NAMES[name]}." if name in OUR_NAMES else _ADVICE.get(name)


def check_names(given: Iterable[str], known: Collection[str], elsewhere: str) -> None:
    """`elsewhere` says where the names of ours that are not `known` here belong."""
    for name in (name for name in given if name not in known):
        ours = OUR_NAMES.get(name, name)
        if name in _ADVICE or ours in known:
            cure = advice(name)
        elif ours in _OF_THE_CALL:
            cure = f"Give {ours} to the call, as in llm.generate(prompt, {ours}=...)."
        elif ours in _RENAMED:
            cure = f"Give {ours} to {elsewhere}."
        else:
            near = "".join(
                f"Did you mean {it}? " for it in difflib.get_close_matches(name, known, 1)
            )
            cure = f"{near}There are: {', '.join(known)}."
        raise RequestError(f"There is no parameter {name!r}. {cure}")
