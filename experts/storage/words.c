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

/* Sets codes[r] to the 4-bit or 8-bit code in row r and column col of a panel, whose first row is
 * the first of words. */
static ALWAYS_INLINE void read_column(enum packing packing, unsigned bits, struct cells words,
                                      size_t col, plane codes)
{
    const uint32_t per_word = WORD_BITS / bits, mask = (1U << bits) - 1;

    if (packing == PACKING_OUTPUTS) {
        for (size_t w = 0; w < PANEL_ROWS / NIBBLES_IN_WORD; w++) {
            uint32_t word = word_at(cells_from(words, w, col).first);
            for (uint32_t r = 0; r < NIBBLES_IN_WORD; r++)
                codes[w * NIBBLES_IN_WORD + r] =
                    word >> 4 * stored_place_in_word(packing, per_word, r) & 15;
        }
        return;
    }
    const uint32_t shift = ((uint32_t)col & (per_word - 1)) * bits;
    words = cells_from(words, 0, (uint32_t)col / per_word);
    if (words.row_pitch == sizeof(uint32_t)) { /* a constant pitch lets the compiler load vectors */
        EACH_ROW (r)
            codes[r] = word_at(words.first + r * sizeof(uint32_t)) >> shift & mask;
    } else {
        EACH_ROW (r)
            codes[r] = word_at(cells_from(words, r, 0).first) >> shift & mask;
    }
}

PER_CPU void words_decode(const struct stored *stored, struct cells words, size_t top, size_t rows,
                          const int32_t *cols, size_t count, struct step *step)
{
    const unsigned bits = stored_code_bits(stored);
    plane codes;

    words = cells_from(words, words_area(stored, (struct area){.top = top}).top, 0);
    memset(step->words, 0, QUADS * sizeof(plane));
    for (size_t c = 0; c < count; c++) {
        if (bits == 4)
            read_column(stored->packing, 4, words, (size_t)cols[c], codes);
        else
            read_column(PACKING_INPUTS, 8, words, (size_t)cols[c], codes);
        EACH_ROW (r)
            step->words[c / 4][r] |= ((uint32_t)r < (uint32_t)rows ? codes[r] : 0) << c % 4 * 8;
    }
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
