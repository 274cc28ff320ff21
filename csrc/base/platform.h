// What the core needs of the operating system. No other file asks which one that is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>

namespace kvd {

// Address space that may not be touched yet, or null.
void* reserve_pages(size_t size);
// Makes some of it readable and writable. It starts as zeros, and takes RAM only once touched.
bool commit_pages(void* address, size_t size);
void release_pages(void* address, size_t size);

// Loads a shared library for the life of the process, and returns one of its symbols.
void* load_symbol(const std::filesystem::path& library, const char* name);

int process_id();

// Arm's dot-product instructions, which only the system can report.
bool has_arm_dot_product();

struct FileStamp {
  uint64_t inode;
  int64_t size;
  int64_t modified;
};

// Safe in a signal handler. Nothing, where the file is missing or a mapped one cannot be cut.
std::optional<FileStamp> stamp_of(const std::filesystem::path& file);

// From now on, a page that has been cut off a mapped file reads as zeros if `is_expected`, which
// runs in a signal handler. Every other bus error goes where it would have gone.
void zero_lost_pages(bool (*is_expected)());

}  // namespace kvd
