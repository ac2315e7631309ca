/* version.h - the release that this is. */
#pragma once

#define MOED_VERSION "0.1.0"
