#include "server/commands/signals.h"

#include <signal.h>
#include <time.h>

/* SIGTERM and SIGINT, the signals that cut a drain short. */
static sigset_t hurry_signals(void)
{
    sigset_t signals;

    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGINT);
    return signals;
}

/* SIGTERM and SIGINT, and SIGHUP unless it is ignored, as under nohup. The kernel delivers a
 * blocked signal to sigwait even if it is ignored, so an ignored SIGHUP must be left out. */
static sigset_t stop_signals(void)
{
    sigset_t signals = hurry_signals();
    struct sigaction on_hangup;

    sigaction(SIGHUP, NULL, &on_hangup);
    if (on_hangup.sa_handler != SIG_IGN)
        sigaddset(&signals, SIGHUP);
    return signals;
}

void signals_block(void)
{
    sigset_t signals = stop_signals();

    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    signal(SIGPIPE, SIG_IGN);
}

const char *signals_await_stop(void)
{
    sigset_t signals = stop_signals();
    int number;

    sigwait(&signals, &number);
    if (number != SIGHUP)
        return number == SIGINT ? "SIGINT" : "SIGTERM";

    /* systemd ends a login session with SIGTERM and then SIGHUP, and sigwait may return them in
     * the other order. The pair is one request to stop, so the SIGTERM must not hurry the drain. */
    signals_await_hurry(0);
    return "SIGHUP";
}

bool signals_await_hurry(double seconds)
{
    sigset_t signals = hurry_signals();

    return sigtimedwait(&signals, NULL, &(struct timespec){0, (long)(seconds * 1e9)}) > 0;
}
