/* The README's first command gets the reply that the README shows. */
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "tests/support/daemon.h"
#include "tests/support/test.h"

/* Free the result. */
static char *readme_line(const char *start)
{
    struct error err;
    char *text;
    size_t size;

    assert_int_equal(file_read("README.md", 1 << 20, &text, &size, &err), OK);
    const char *at = strstr(text, start);
    assert_non_null(at);
    char *line = strndup(at, strcspn(at, "\n"));
    free(text);
    return line;
}

/* "..." stands for the rest of a list. The last digits depend on the CPU's kernels. */
static void assert_as_shown(char *reply, char *shown)
{
    while (*shown) {
        if (strncmp(shown, "...", 3) == 0) {
            shown += 3;
            reply += strcspn(reply, "]");
        } else if (strchr("-0123456789", *shown)) {
            double got = strtod(reply, &reply), expected = strtod(shown, &shown);
            assert_float_equal(got, expected, 1e-6);
        } else if (*reply++ != *shown++) {
            fail_msg("the README has %s, but the reply has %s", shown - 1, reply - 1);
        }
    }
    assert_string_equal(reply, "\n");
}

static void test_the_first_curl_line(void **state)
{
    struct daemon *moed = daemon_start(NULL);
    char *line = readme_line("curl "), *shown = readme_line("{\"outputs\"");
    char command[1024], reply[1024] = "";

    (void)state;
    snprintf(command, sizeof command,
             "%s --silent --noproxy '*' --connect-to localhost:8080:127.0.0.1:%u", line,
             moed->port);
    FILE *curl = popen(command, "r"); // NOLINT(cert-env33-c): a reader gives it to a shell too
    assert_non_null(curl);
    assert_non_null(fgets(reply, sizeof reply, curl));
    assert_int_equal(pclose(curl), 0);
    assert_as_shown(reply, shown);
    free(shown);
    free(line);
    daemon_stop(moed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_the_first_curl_line)};

    return cmocka_run_group_tests(tests, NULL, NULL);
}
