// A chat with a qexport bundle. This file is the same in every bundle: what differs is in app/qexport.json.
// It needs ExecuTorch's Android module, 1.3 or later, and org.json.
package qexport

import java.io.Closeable
import java.io.File
import java.text.Normalizer
import java.util.Calendar
import java.util.GregorianCalendar
import java.util.Locale
import java.util.concurrent.CancellationException
import java.util.concurrent.ConcurrentHashMap
import org.json.JSONArray
import org.json.JSONObject
import org.pytorch.executorch.extension.llm.LlmCallback
import org.pytorch.executorch.extension.llm.LlmModule

/**
 * Call it off the main thread. A call that throws leaves the conversation as it was.
 *
 * @param folder holds the bundle's files under their own paths.
 * @param temperature 0 is greedy. The bundle's README says what other values mean for its runner.
 * @param answerShare the share of the context that is kept free for an answer, by dropping the oldest turns.
 */
class Conversation(
    folder: File,
    private val temperature: Float = 0f,
    answerShare: Float = 0.25f,
) : Closeable {
    enum class Ending { COMPLETE, CONTEXT_FULL, CANCELLED }

    /** [droppedTurns] counts the old questions that were forgotten, with their answers, to make room. */
    data class Answer(val text: String, val ending: Ending, val droppedTurns: Int)

    /** The turn may not fit into the context, even without the earlier ones. */
    class TooLongException(message: String) : IllegalArgumentException(message)

    /** [code] is a value of ExecuTorch's `Error`. */
    class ModuleException(val code: Int, message: String) : RuntimeException("ExecuTorch error $code: $message")

    private val settings = JSONObject(File(folder, "app/qexport.json").readText())

    init {
        require(settings.optInt("format") == 1) { "Use the Conversation.kt of the bundle in $folder, if it has one." }
        require(answerShare in 0f..1f) { "answerShare is $answerShare. Give a share from 0 to 1." }
        val most = settings.getInt("max_temperature")
        require(temperature >= 0f && (most == 0 || temperature <= most)) {
            "The runner does not take the temperature $temperature. See the bundle's README."
        }
    }

    private val model = File(folder, settings.getString("model")).canonicalPath
    private val tokenizer = File(folder, settings.getString("tokenizer")).path
    private val context = settings.getInt("context")
    private val longestPrompt = settings.getInt("longest_prompt")
    private val roomyPrompt = minOf(longestPrompt, context - (context * answerShare).toInt())
    private val restarts = settings.getBoolean("restarts")
    private val stops = settings.getJSONArray("stops").strings()
    private val modelNames = settings.getJSONObject("model_names")
    private val template = Template(settings)

    private var history = listOf<Message>()
    private var module: LlmModule? = null
    private var cachedText: String? = "" // what the module's KV cache holds; null if that is not known
    private var cachedTokens = 0
    private var closed = false
    @Volatile private var cancelled = false

    init {
        // Two modules on one file share the backend's state, and garble each other's answers.
        check(openModels.put(model, true) == null) { "A conversation with $model is open. Close it first." }
    }

    /** [onText] gets the answer piece by piece, on the calling thread. */
    @Synchronized
    fun ask(question: String, onText: (String) -> Unit = {}): Answer {
        require(question.isNotBlank()) { "The question is blank." }
        return answer(listOf(Message(Role.USER, template.asText(question))), onText)
    }

    /** Goes on after an answer that calls tools. Give a result for each call, in their order. */
    @Synchronized
    fun giveToolResults(results: List<String>, onText: (String) -> Unit = {}): Answer {
        require(results.isNotEmpty()) { "Give at least one result." }
        check(history.isNotEmpty()) { "No answer has called a tool. Ask a question first." }
        return answer(results.map { Message(Role.TOOL, template.asText(it)) }, onText)
    }

    /** From any thread: ends the running answer at its next token. What it has said stays in the conversation. */
    fun cancel() {
        cancelled = true
    }

    /** Forgets every turn. */
    @Synchronized
    fun clear() {
        history = listOf()
    }

    /** Cancels a running answer and waits for it. */
    override fun close() {
        cancel()
        synchronized(this) {
            if (closed) return
            module?.close()
            closed = true
            openModels.remove(model)
        }
    }

    private fun answer(added: List<Message>, onText: (String) -> Unit): Answer {
        check(!closed) { "The conversation is closed." }
        cancelled = false
        var messages = history + added
        var prompt = template.prompt(messages)
        var dropped = 0
        // The module reports the tokens that it has read, so only the new text needs a bound.
        val limit = if (messages.hasOlderTurns()) roomyPrompt else longestPrompt
        var cached = cachedText?.takeIf {
            prompt.text.length > it.length && prompt.text.startsWith(it) &&
                cachedTokens + prompt.mostTokensAfter(it.length) <= limit
        }
        if (cached == null) {
            while (prompt.mostTokensAfter(0) > roomyPrompt && messages.hasOlderTurns()) {
                messages = messages.drop(1).dropWhile { it.role != Role.USER }
                prompt = template.prompt(messages)
                dropped++
            }
            // Qualcomm's runner aborts the process on a prompt that is too long.
            if (prompt.mostTokensAfter(0) > longestPrompt) {
                throw TooLongException(
                    "With the system prompt and the tools, this turn may take ${prompt.mostTokensAfter(0)} tokens, " +
                        "and a prompt can have $longestPrompt. Shorten it, or export with a longer --context."
                )
            }
            restart()
            cached = ""
        }
        val reply = generate(prompt.text, cached.length, onText)
        val ending = if (reply.stopped) Ending.COMPLETE else if (cancelled) Ending.CANCELLED else Ending.CONTEXT_FULL
        if (reply.shown.isEmpty() && !reply.stopped) return Answer("", ending, 0)
        history = messages + Message(Role.ASSISTANT, reply.written())
        return Answer(reply.shown.toString(), ending, dropped)
    }

    private fun List<Message>.hasOlderTurns() = count { it.role == Role.USER } > 1

    private fun restart() {
        if (cachedText == "") return
        cachedText = null
        if (restarts) {
            module?.resetContext()
        } else { // Qualcomm's runner ignores resetContext
            module?.close()
            module = null
        }
        cachedText = ""
        cachedTokens = 0
    }

    private fun generate(prompt: String, from: Int, onText: (String) -> Unit): Reply {
        val running = module ?: LlmModule(settings.getInt("model_type"), model, tokenizer, temperature)
        module = running
        cachedText = null
        val reply = Reply(running, onText)
        try {
            running.generate(prompt.substring(from), context, reply, false)
        } catch (error: RuntimeException) {
            if (!reply.halted && reply.failure == null) throw error
        }
        reply.failure?.let { throw it }
        if (!reply.halted) {
            val stats = JSONObject(checkNotNull(reply.stats) { "The module ended without an answer or an error." })
            cachedTokens += stats.getInt("prompt_tokens") + stats.getInt("generated_tokens")
            // The last token is never read back. Unless that is the stop, the cache lacks the answer's end.
            if (reply.stopped) cachedText = prompt + reply.written()
        }
        return reply
    }

    private inner class Reply(val running: LlmModule, val onText: (String) -> Unit) : LlmCallback {
        val shown = StringBuilder()
        var stopped = false
        var halted = false
        var failure: Throwable? = null
        var stats: String? = null
        private val upToLastToken = StringBuilder()
        private val plain = StringBuilder()

        /** For later prompts. A special token that the model only spelled out stays text. */
        fun written() = upToLastToken.toString() + template.asText(plain.toString())

        override fun onResult(result: String) {
            // The runners go on after a stop that is their first token, or that they have no place for.
            if (stopped || cancelled || failure != null) return halt()
            if (result in stops) {
                stopped = true
                return
            }
            if (result in template.specialTokens) {
                upToLastToken.append(template.asText(plain.toString())).append(result)
                plain.setLength(0)
            } else {
                plain.append(result)
            }
            val piece = modelNames.optString(result, result)
            shown.append(piece)
            try {
                onText(piece)
            } catch (error: Throwable) {
                failure = error
            }
        }

        override fun onStats(stats: String) {
            this.stats = stats
        }

        override fun onError(errorCode: Int, message: String) {
            if (!halted && failure == null) failure = ModuleException(errorCode, message)
        }

        /** Qualcomm's runner ignores `stop`. An exception ends its loop, and the JNI layer catches that. */
        private fun halt() {
            halted = true
            if (restarts) running.stop() else throw CancellationException()
        }
    }

    private enum class Role { USER, ASSISTANT, TOOL }

    private class Message(val role: Role, val text: String)

    private class Part(val text: String, val mostTokens: Int)

    private class Prompt(private val parts: List<Part>) {
        val text = parts.joinToString("") { it.text }

        fun mostTokensAfter(characters: Int): Int {
            var end = 0
            return parts.sumOf {
                end += it.text.length
                if (end > characters) it.mostTokens else 0
            }
        }
    }

    /** The model's chat template, as the texts that it writes between each two kinds of message. */
    private class Template(settings: JSONObject) {
        val specialTokens = settings.getJSONArray("special_tokens").strings()
        private val marks = (specialTokens + settings.getJSONArray("turn_marks").strings()).groupBy { it[0] }
        private val oneTokenWords = settings.getString("one_token_words").split(" ").toSet()
        private val composes = settings.getBoolean("composes")
        private val steps = settings.getJSONObject("steps")
        private val limit = settings.optString("limit")

        /** The runner finds special tokens anywhere in a prompt. A zero-width space inside one hides it. */
        fun asText(typed: String): String {
            val whole = String(typed.toByteArray()) // without halves of surrogate pairs
            val text = if (composes) Normalizer.normalize(whole, Normalizer.Form.NFC) else whole
            val safe = StringBuilder()
            var at = 0
            while (at < text.length) {
                val next = text.offsetByCodePoints(at, 1)
                val found = marks[text[at]].orEmpty().filter { text.startsWith(it, at) }
                if (found.any { it.length == next - at }) safe.append('\uFFFD') else safe.append(text, at, next)
                if (found.isNotEmpty()) safe.append('\u200B')
                at = next
            }
            return safe.toString()
        }

        fun prompt(messages: List<Message>): Prompt {
            val latest = messages.indexOfLast { it.role == Role.USER }
            val kinds = messages.mapIndexed { index, message ->
                when (message.role) {
                    Role.USER -> if (index < latest) "question" else "latest"
                    Role.ASSISTANT -> if (index < latest) "answer" else "call"
                    Role.TOOL -> "result"
                }
            }
            val today = GregorianCalendar()
            val parts = (listOf("start") + kinds + "end").zipWithNext().flatMapIndexed { index, (before, kind) ->
                val step = steps.optJSONObject("$before>$kind") ?: throw UnsupportedOperationException(limit)
                val content = messages.getOrNull(index)?.let { edited(it.text, step) }.orEmpty()
                val text = dated(step.getString("text"), today)
                listOf(Part(text, step.getInt("most_tokens")), Part(content, mostTokens(content)))
            }
            return Prompt(parts)
        }

        /** A token covers at least a byte, and a common word is known to be one token. */
        private fun mostTokens(text: String): Int {
            val known = WORD.findAll(text).map { it.value }.filter { it in oneTokenWords }
            return text.toByteArray().size - known.sumOf { it.length }
        }

        private fun dated(text: String, today: Calendar) =
            DATE_FIELD.replace(text) { String.format(Locale.US, "%t" + it.groupValues[1], today) }

        private fun edited(text: String, step: JSONObject): String {
            val start = step.getString("trim_start")
            val end = step.getString("trim_end")
            val kept = withThinking(text, step.getString("thinking")).trimStart { it in start }.trimEnd { it in end }
            return if (step.getBoolean("quoted")) quoted(kept) else kept
        }

        private fun withThinking(text: String, rule: String): String {
            if (rule == "keep" || "</think>" !in text) return text
            val rest = text.substringAfterLast("</think>")
            if (rule == "cut") return rest
            val thought = text.substringBefore("</think>").substringAfterLast("<think>").trim('\n')
            val block = if (rule == "tidy" && thought.isNotEmpty()) "<think>\n$thought\n</think>\n\n" else ""
            return block + rest.trimStart('\n')
        }

        /** As a template's `tojson` writes it. org.json would escape each slash too. */
        private fun quoted(text: String) = text.asIterable().joinToString("", "\"", "\"") {
            val short = "\"\\\n\r\t\b\u000C".indexOf(it)
            if (short >= 0) "\\" + "\"\\nrtbf"[short] else if (it < ' ') "\\u%04x".format(it.code) else "$it"
        }
    }

    private companion object {
        val WORD = Regex("(?<=[!-~] )[A-Za-z]+(?=[ .,?!])")
        val DATE_FIELD = Regex("\uFDD2([A-Za-z])")
        val openModels = ConcurrentHashMap<String, Boolean>()

        fun JSONArray.strings() = (0 until length()).map { getString(it) }.toSet()
    }
}
