/* dashboard.c - serves the files of dashboard/, which are built into the binary. */
#include <string.h>

#include "base/embed.h"
#include "server/routes/routes.h"

EMBED(dashboard_page, "server/dashboard/index.html");
EMBED(dashboard_style, "server/dashboard/style.css");
EMBED(dashboard_icon, "server/dashboard/icon.svg");
EMBED(dashboard_main, "server/dashboard/main.js");
EMBED(dashboard_charts, "server/dashboard/charts.js");
EMBED(dashboard_figures, "server/dashboard/figures.js");

static const struct file {
    const char *path, *type, *text;
} files[] = {
    {"/", "text/html; charset=utf-8", dashboard_page},
    {"/dashboard/style.css", "text/css", dashboard_style},
    {"/dashboard/icon.svg", "image/svg+xml", dashboard_icon},
    {"/dashboard/main.js", "text/javascript", dashboard_main},
    {"/dashboard/charts.js", "text/javascript", dashboard_charts},
    {"/dashboard/figures.js", "text/javascript", dashboard_figures},
};

/* Replies with the dashboard's file at the call's path, under a Content-Security-Policy and with
 * Cache-Control: no-cache. Any other path is ERR_NOT_FOUND. */
enum status handle_dashboard(struct call *call, struct error *err)
{
    for (const struct file *file = files; file < files + COUNT_OF(files); file++) {
        if (strcmp(file->path, call->path) != 0)
            continue;
        /* The page holds the API key, so it may load nothing from elsewhere, nor be framed. */
        reply_header(&call->reply, "Content-Security-Policy",
                     "default-src 'self'; base-uri 'none'; frame-ancestors 'none'");
        reply_header(&call->reply, "Cache-Control", "no-cache");
        return reply_static(&call->reply, file->type, file->text, strlen(file->text));
    }
    return fail(err, ERR_NOT_FOUND, "there is nothing at %.200s; the dashboard is at /",
                call->path);
}
