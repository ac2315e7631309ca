/* No wake-up can be lost. A sender writes `newest` and then reads `asleep`, and the HTTP thread
 * writes `asleep` and then reads `newest`. So at least one of the two sees the other's write. */
#include "server/http/inbox.h"

#include <stddef.h>
#include <sys/eventfd.h>

void inbox_ring(struct inbox *inbox)
{
    eventfd_write(inbox->bell, 1);
}

void inbox_post(struct inbox *inbox, struct letter *letter)
{
    letter->next = inbox->newest;
    while (!atomic_compare_exchange_weak(&inbox->newest, &letter->next, letter))
        continue;
    if (atomic_exchange(&inbox->asleep, false))
        inbox_ring(inbox);
}

bool inbox_may_sleep(struct inbox *inbox)
{
    inbox->asleep = true;
    return !inbox->newest;
}

struct letter *inbox_take(struct inbox *inbox)
{
    struct letter *oldest = NULL;

    inbox->asleep = false;
    for (struct letter *letter = atomic_exchange(&inbox->newest, NULL), *older; letter;
         letter = older) {
        older = letter->next;
        letter->next = oldest;
        oldest = letter;
    }
    return oldest;
}
