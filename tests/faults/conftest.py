import pytest
import tokenizers
import transformers
from checkpoints import tiny_llama


@pytest.fixture(scope="session")
def chatter(tmp_path_factory):
    """A tiny chat model with a token for each byte, and a template of several lines."""
    folder = tmp_path_factory.mktemp("chatter")
    tiny_llama(folder)
    tokens = ["<unk>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}\n{{ m.role }} » {{ m.content }}\n{% endfor %}\nassistant »"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    return folder
