"""A real tokenizer that needs no download: byte-level, with a ChatML template."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

WORDS = [
    "the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "with", "was", "not", "but",
    "memory", "training", "model", "gradient", "sample", "answer", "explain", "describe",
    "system", "user", "assistant", "You", "are", "a", "helpful",
]  # fmt: skip
SPECIAL = [
    "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>",
    "<|image_pad|>", "<|video_pad|>", "<image>",
]  # fmt: skip
# Like many real ones, it drops in silence the roles and the tools that it does not know.
TEMPLATE = (
    "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def small_core():
    """Each of WORDS is one token after a space, and a Chinese character is three."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([f"{word} {word}" for word in WORDS], trainer)
    return core


def small_tokenizer(template=TEMPLATE):
    import transformers

    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=small_core(),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )
