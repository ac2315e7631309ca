#include "experts/checkpoint/wrappers.h"

#include "base/text.h"

/* What models, PEFT and TRL call the language model inside them. These words are dropped only from
 * the start of a name. */
static const char *const containers[] = {
    "model.", "language_model.", "backbone.", "base_model.", "pretrained_model.",
    "llm.",   "thinker.",
};

/* The length of a name's first word with its dot, or 0 if that word is the name's last. */
static size_t word_length(const char *name)
{
    const char *dot = strchr(name, '.');
    return dot ? (size_t)(dot + 1 - name) : 0;
}

/* Whether a name's first word comes from a PyTorch wrapper, which can be put around any module. A
 * wrapper keeps its module as `module`, or under a private name such as `_orig_mod` or
 * `_fsdp_wrapped_module`. */
static bool starts_with_wrapper(const char *name)
{
    const char *last = name[0] == '_' ? memrchr(name, '_', word_length(name)) : NULL;

    if (last)
        return starts_with(last, "_mod.") || starts_with(last, "_module.");
    return starts_with(name, "module.");
}

/* Whether a name's first word is one of the containers, such as "model.". */
static bool starts_with_container(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(containers); i++)
        if (starts_with(name, containers[i]))
            return true;
    return false;
}

const char *unwrap_name(struct arena *arena, const char *name)
{
    while (starts_with_container(name) || starts_with_wrapper(name))
        name += word_length(name);
    if (!strstr(name, "mod")) /* most names have no wrapper left, and need no copy */
        return name;

    char *copy = arena_copy(arena, name);
    for (char *word = copy; word && word_length(word);) {
        char *next = word + word_length(word);
        if (starts_with_wrapper(word))
            memmove(word, next, strlen(next) + 1);
        else
            word = next;
    }
    return copy;
}
