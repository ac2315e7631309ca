#include "experts/storage/words.h"

#include "experts/storage/indexes.h"

enum { WORD_BITS = 32, NIBBLES_IN_WORD = 8 };

struct view words_view(const struct stored *stored)
{
    struct view view = stored->values;

    view.type = STORAGE_I32;
    return view;
}

struct area words_area(const struct stored *stored, struct area area)
{
    const size_t per_word = WORD_BITS / stored_code_bits(stored);

    if (stored->packing == PACKING_OUTPUTS)
        return (struct area){area.top / per_word, divide_up(area.rows, per_word), area.left,
                             area.cols};
    return (struct area){area.top, area.rows, area.left / per_word, divide_up(area.cols, per_word)};
}

/* Each word has one column of 8 rows, and goes to a vector that has those rows in its lanes. A lane
 * shifts its own nibble to the top, above the columns that came before. */
PER_CPU void words_transpose_nibbles(const struct cells *words, size_t count, plane *planes)
{
    typedef uint32_t eight_rows __attribute__((vector_size(4 * NIBBLES_IN_WORD)));
    const eight_rows to_top = 28 - 4 * (eight_rows){0, 4, 1, 5, 2, 6, 3, 7};
    struct cells columns = *words;

    for (size_t w = 0; w < count; w++, columns = cells_from(columns, 0, NIBBLES_IN_WORD)) {
        EACH (r, PANEL_ROWS / NIBBLES_IN_WORD) {
            eight_rows codes = {0};
            EACH (c, NIBBLES_IN_WORD)
                codes =
                    codes >> 4 | (word_at(cells_from(columns, r, c).first) << to_top & 0xf0000000);
            memcpy(&planes[w][r * NIBBLES_IN_WORD], &codes, sizeof codes);
        }
    }
}

/* words_reorder, for a constant width of codes. A last word that is not full repeats its last code.
 */
static ALWAYS_INLINE void pick_codes(unsigned bits, plane const *restrict panel,
                                     const int32_t *order, size_t cols, plane *restrict planes)
{
    const uint32_t per_word = WORD_BITS / bits, top = WORD_BITS - bits;

    for (size_t w = 0; w * per_word < cols; w++) {
        const uint32_t *words[NIBBLES_IN_WORD];
        uint32_t to_top[NIBBLES_IN_WORD];

        EACH (c, per_word) {
            const uint32_t col = (uint32_t)order[min_size(w * per_word + c, cols - 1)];
            words[c] = panel[col / per_word];
            to_top[c] = top - col % per_word * bits;
        }
        EACH_ROW (r) {
            uint32_t codes = 0;
            EACH (c, per_word)
                codes = codes >> bits | (words[c][r] << to_top[c] & UINT32_MAX << top);
            planes[w][r] = codes;
        }
    }
}

PER_CPU void words_reorder(const struct stored *stored, plane const *panel, const int32_t *order,
                           size_t cols, plane *planes)
{
    if (stored_code_bits(stored) == 4)
        pick_codes(4, panel, order, cols, planes);
    else
        pick_codes(8, panel, order, cols, planes);
}

size_t stored_order_room(const struct stored *stored)
{
    size_t numbers = stored->groups.name ? stored->cols + stored_scale_blocks(stored) : 0;

    return round_up(numbers * sizeof(int32_t), CACHE_LINE);
}

enum status stored_order(const struct stored *stored, int32_t *order, void *room, struct error *err)
{
    const struct view *view = &stored->groups;
    const size_t blocks = stored_scale_blocks(stored);
    int32_t *groups = room, *filled = groups + stored->cols;

    TRY(indexes_read(view, stored->cols, blocks, "groups", groups, err));
    memset(filled, 0, blocks * sizeof *filled);
    for (size_t c = 0; c < stored->cols; c++) {
        size_t nth = (size_t)filled[groups[c]]++,
               place = (size_t)groups[c] * stored->block_cols + nth;

        if (nth >= stored->block_cols || place >= stored->cols)
            return fail(err, ERR_INVALID,
                        "%s: tensor %s puts too many inputs in group %d, for a group_size of %zu; "
                        "is the config the one that came with these weights?",
                        view->path, view->name, groups[c], stored->block_cols);
        if (place != c && !stored->reordered)
            return fail(
                err, ERR_INVALID,
                "%s: tensor %s reorders the inputs, but the config's desc_act is false; set "
                "it to true",
                view->path, view->name);
        order[place] = (int32_t)c;
    }
    return OK;
}
