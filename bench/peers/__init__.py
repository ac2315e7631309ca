"""Times moed beside other engines that run a mixture-of-experts layer on the CPU."""
